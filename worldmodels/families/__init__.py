"""The model families, one file each. Everything else finds a family through this registry."""

from worldmodels.families.base import Family
from worldmodels.families.density import Density
from worldmodels.families.deterministic import Deterministic
from worldmodels.families.gp_wgan import GPWGAN
from worldmodels.families.sgan import SGAN
from worldmodels.families.tabular import Tabular

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        SGAN(),
        GPWGAN(),
        Deterministic(),
        Tabular(),
        Density(),
    )
}
