"""The SGAN family (Song et al. 2017): the critic's slope is fitted to point from generated outcomes to real ones.

The formulas are in `nets/losses.py`. `objectives.Adversarial` trains on them, and adds early help for rare outcomes.
"""

from worldmodels.families.adversarial import AdversarialFamily
from worldmodels.nets import losses


class SGAN(AdversarialFamily):
    name = "sgan"
    draws_along_segments = True

    def critic_loss(self, penalty: float) -> losses.CriticLoss:
        return losses.sgan_critic_loss
