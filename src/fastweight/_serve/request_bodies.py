"""The fields of each route's JSON. Unknown ones are ignored, and null means the default."""

import re
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from fastweight._inference.generation.sampling import Sampling
from fastweight._serve import limits
from fastweight._serve.limits import RequestError

Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=1, le=limits.COMPLETIONS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_EXPECTED = {"prompt": "a string, a list of strings, a list of token ids, or a list of such lists"}
# Escapes are matched from the left, so that a backslash which is itself escaped begins none.
_HALF_CHARACTER = re.compile(rb"(?i)\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2}))")


class Body(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        # Editors count in UTF-16, and cut a text in the middle of an emoji.
        body = _HALF_CHARACTER.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)
        if not faults[0]["loc"]:
            raise RequestError(f"The body must be a JSON object in UTF-8. {faults[0]['msg']}.")
        field = str(faults[0]["loc"][0])
        # A field that takes several types has a fault for each of them.
        if field in _EXPECTED and sum(fault["loc"][0] == field for fault in faults) > 1:
            raise RequestError(f"{field} must be {_EXPECTED[field]}.", field=field)
        place = ".".join(map(str, faults[0]["loc"]))
        raise RequestError(f"{place}: {faults[0]['msg']}.", field=field)


class _SamplingBody(Body):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=limits.STOPS)] = []
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[
        float,
        Field(ge=1e-3, le=1e3),
        Field(validation_alias=pydantic.AliasChoices("repetition_penalty", "repeat_penalty")),
    ] = 1.0
    logit_bias: dict[str, float] | list[Any] = {}

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, max_tokens: int, completions: int) -> Sampling:
        if self.logit_bias:
            raise RequestError("logit_bias is not supported. Leave it out.", field="logit_bias")
        if completions > limits.COMPLETIONS or completions * max_tokens > limits.GENERATED_TOKENS:
            raise RequestError(
                f"A request may ask for {limits.COMPLETIONS} completions and "
                f"{limits.GENERATED_TOKENS:,} tokens in all, not {completions:,} of {max_tokens:,} "
                "each. Split it."
            )
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature if self.top_p else 0.0,
            top_k=max(0, self.top_k),
            top_p=self.top_p or 1.0,
            # llama.cpp's clients ask for a random seed with -1.
            seed=None if self.seed in (None, -1) else self.seed % 2**64,
            stop=tuple(filter(None, self.stop)),
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )


class _StreamOptions(Body):
    include_usage: bool = False


class CompletionBody(_SamplingBody):
    prompt: str | _Texts | Ids | Annotated[list[Ids], Field(fail_fast=True)] = ""
    suffix: str = ""
    max_tokens: Annotated[int, Field(ge=0, le=limits.MAX_TOKENS)] = 16
    n: _Count = 1
    best_of: int | None = None
    logprobs: Annotated[int, Field(ge=0, le=limits.LOGPROBS)] | None = None
    echo: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def prompts(self) -> list[Any]:
        """Each is a string or a list of ids."""
        if self.prompt == []:
            raise RequestError("prompt is an empty list. Give at least one.", field="prompt")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported. Leave it out.", field="best_of")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class _ExtraFile(Body):
    text: str


class InfillBody(_SamplingBody):
    input_prefix: str = ""
    prompt: str = ""
    input_suffix: str = ""
    input_extra: Annotated[list[_ExtraFile], Field(fail_fast=True)] = []
    n_predict: Annotated[int, Field(ge=-1, le=limits.MAX_TOKENS)] = 128
    n_cmpl: _Count = 1
    n_indent: Annotated[int, Field(ge=0)] = 0
    response_fields: _Texts = []
    """Only llama.vim sends these."""
    stream: bool = False


class TokenizeBody(Body):
    prompt: Annotated[str, Field(validation_alias=pydantic.AliasChoices("prompt", "content"))]


class DetokenizeBody(Body):
    tokens: Ids
