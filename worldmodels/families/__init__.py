"""The model families, one file each. This registry alone knows their names."""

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
