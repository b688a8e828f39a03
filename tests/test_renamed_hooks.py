"""A subclass that overrides a hook under its former name is refused, not ignored."""

import pytest
from gymnasium import spaces

from sb3_lwm.models import WorldModel
from sb3_lwm.models.dynamics import DenseDynamics
from sb3_lwm.models.flat import FlatEncoder
from sb3_lwm.objectives import Contrastive, Inverse
from sb3_lwm.training.construction import build_model

SPACES = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)


@pytest.mark.parametrize(
    ("base", "old", "new"),
    [
        (Contrastive, "losses", "compute_loss"),
        (Contrastive, "prepare", "prepare_training"),
        (Contrastive, "batch", "create_batch"),
        (Contrastive, "learning_rate", "optimizer_config"),
        (Contrastive, "min_spread", "min_latent_std"),
        # Its constructor sets the new attribute on the instance
        (Contrastive, "wants_alternatives", "requires_counterfactuals"),
        (Inverse, "inverse", "compute_inverse_loss"),
        (FlatEncoder, "reads_any_size", "supports_any_size"),
        (FlatEncoder, "dynamics_class", "dynamics"),
        (DenseDynamics, "fingerprints", "compute_state_keys"),
    ],
)
def test_a_former_hook_is_refused_with_the_new_name(base, old, new):
    subclass = type("Child", (type("Parent", (base,), {old: True}),), {})
    model_kwargs = {FlatEncoder: {"encoder": subclass}, DenseDynamics: {"dynamics": subclass}}.get(base)
    with pytest.raises(TypeError, match=f"{old} has no effect.* {new}"):
        build_model(*SPACES, "contrastive" if model_kwargs else subclass, model_kwargs, None)


def test_a_former_name_is_free_in_a_class_that_defines_the_new_hook():
    class Recording(Contrastive):
        def __init__(self, model):
            super().__init__(model)
            self.losses, self.inverse = [], None

        def compute_loss(self, model, batch, stage):
            return super().compute_loss(model, batch, stage)

    build_model(*SPACES, Recording, None, None)


def test_a_stored_model_loads_although_its_encoder_has_former_attributes(tmp_path):
    class Former(FlatEncoder):
        dynamics_class = DenseDynamics
        likes_channels_last = True

    WorldModel(*SPACES, Former, dynamics=DenseDynamics).save(tmp_path / "model.lwm")
    assert type(WorldModel.load(tmp_path / "model.lwm").encoder.network) is Former
