"""Apple's MPS has no float64, so a tensor is moved to the CPU before it is converted to that dtype."""

import torch as th
from helpers import make_agent
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from torch.overrides import TorchFunctionMode

from sb3_lwm import CuriosityCallback, collect_transitions
from sb3_lwm.cli import main
from sb3_lwm.curiosity import BONUSES


class Float64Recorder(TorchFunctionMode):
    """Records the calls that create a float64 tensor on a model's device, which on the CPU is inferred from the arguments."""

    def __init__(self):
        super().__init__()
        self.functions, self.last_cpu_tensor = [], None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if th.is_tensor(result) and result.dtype == th.float64:
            inputs = [value for value in args if th.is_tensor(value) and value is not self.last_cpu_tensor]
            if kwargs.get("device") is not None or any(value.dtype == th.float32 for value in inputs):
                self.functions.append(function)
        self.last_cpu_tensor = result if function is th.Tensor.cpu else None
        return result


def test_recorder_detects_a_conversion_only_without_a_move_to_the_cpu():
    with Float64Recorder() as recorder:
        th.zeros(1).cpu().double()
        th.zeros(1).double()
    assert recorder.functions == [th.Tensor.double]


def test_curiosity_creates_no_float64_tensor_on_its_device():
    agent = make_agent(PPO, n_epochs=1)
    with Float64Recorder() as recorder:
        agent.learn(32, CuriosityCallback(list(BONUSES), combine="sum"))
    assert recorder.functions == []
    assert th.float64 not in {tensor.dtype for tensor in agent.curiosity.state_dict().values()}


def test_inspect_creates_no_float64_tensor_on_the_models_device(cartpole_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cartpole_model.save("model.lwm")
    collect_transitions(make_vec_env("CartPole-v1"), 200, seed=0).save("data.lwm")
    with Float64Recorder() as recorder:
        main(["inspect", "model.lwm", "--transitions", "data.lwm", "--out", "report.html"])
    assert recorder.functions == []
