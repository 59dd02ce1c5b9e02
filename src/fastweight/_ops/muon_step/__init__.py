"""A step of Muon and of the AdamW beside it, in one call. Its plain form is `optim.Muon`."""

from fastweight._ops.muon_step.cpu import GroupSettings, MuonStep, Trained

__all__ = ["GroupSettings", "MuonStep", "Trained"]
