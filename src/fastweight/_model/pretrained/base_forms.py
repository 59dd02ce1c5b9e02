"""Picks the form in which a base runs."""

import torch

from fastweight._model.pretrained.base_files import BaseFiles, PretrainedShape
from fastweight._model.pretrained.base_loading import load_causal_model
from fastweight._model.pretrained.conversion import InexactError, load_quantised
from fastweight._model.pretrained.frozen_base import FrozenBase
from fastweight._model.pretrained.quantised_base import QuantisedBase
from fastweight._model.pretrained.quantised_llama import why_unsupported
from fastweight._model.pretrained.transformers_base import TransformersBase
from fastweight._ops import kernels
from fastweight._progress import log


@torch.inference_mode(False)
def load_base(files: BaseFiles, shape: PretrainedShape, may_quantise: bool) -> FrozenBase:
    if may_quantise:
        reason = why_unsupported(files.config(), shape.context)
        if not kernels.is_loaded():
            reason = "fastweight's kernels are missing or turned off"
        try:
            if reason is None:
                return QuantisedBase(load_quantised(files, shape), shape)
        except InexactError as error:
            reason = str(error)
        log.info("%s runs in transformers, which is slower: %s.", shape.base, reason)
    return TransformersBase(load_causal_model(files), shape)
