"""The stages that look for latent states."""

from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.stages.base import Stage


def latent_stages(study: OrdinaryStudy) -> list[Stage]:
    return []
