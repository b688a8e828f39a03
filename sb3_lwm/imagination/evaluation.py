import torch as th

from sb3_lwm.common.actions import encode_actions
from sb3_lwm.data import Batch
from sb3_lwm.imagination.replay import encode_rollouts, replay_actions
from sb3_lwm.models import WorldModel
from sb3_lwm.models.ensemble import EnsembleDynamics


@th.no_grad()
def compute_model_metrics(model: WorldModel, batch: Batch, gamma: float) -> dict[str, float]:
    """
    Replay real action sequences in the model.

    :param batch: sequences that the model was not fitted on
    :return: the discounted imagined and real returns of the sequences; the RMSE of the imagined states, in standard
        deviations; the members' disagreement; and the mean fraction of a feature's variance that one step explains
    """
    dynamics, real = model.dynamics, encode_rollouts(model, batch)
    assert isinstance(dynamics, EnsembleDynamics)
    imagined, states, next_states = replay_actions(model, batch, real.latents[0]), real.latents[:-1], real.latents[1:]
    errors = (imagined.latents[1:] - next_states) / dynamics.state_scale
    actions = encode_actions(batch.actions[0], model.action_space)
    # The better of two trivial predictions: the mean, and no change
    baselines = (dynamics.standardize(next_states[0]), (next_states[0] - states[0]) / dynamics.state_scale)
    baseline_errors = th.minimum(*(baseline.square().mean(dim=0) for baseline in baselines))
    explained = (1 - errors[0].square().mean(dim=0) / baseline_errors)[baseline_errors > 1e-8].clamp(min=0)
    return {
        "imagined_return": imagined.compute_returns(gamma).mean().item(),
        "real_return": real.compute_returns(gamma).mean().item(),
        "multi_step_error": errors[batch.mask].square().mean().sqrt().item(),
        "disagreement": dynamics.compute_disagreement(states[0], actions).mean().item(),
        "explained_variance": explained.mean().item() if len(explained) else 1.0,
    }
