"""The GP-WGAN family (Gulrajani et al. 2017): a Wasserstein critic, whose slope is held near 1."""

from functools import partial

from worldmodels.families.adversarial import AdversarialFamily
from worldmodels.nets import losses


class GPWGAN(AdversarialFamily):
    name = "gp-wgan"

    def critic_loss(self, penalty: float) -> losses.CriticLoss:
        return partial(losses.gp_wgan_critic_loss, penalty=penalty)
