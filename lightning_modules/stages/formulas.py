"""The stages that look for terms with constants inside."""

from lightning_modules.fitting.ordinary import OrdinaryStudy
from lightning_modules.stages.base import Stage


def formula_stages(study: OrdinaryStudy) -> list[Stage]:
    return []


def replacing_stages(study: OrdinaryStudy) -> list[Stage]:
    return []
