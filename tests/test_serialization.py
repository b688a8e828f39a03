"""A file loads as it was saved, or is refused with an error that names it. Loading runs no code and imports nothing."""

import copy
import enum
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import safetensors.numpy
import torch as th
from gymnasium import spaces
from helpers import flatten_weights
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from torch.nn import functional as F

from sb3_lwm import Transitions, WorldModel, collect_transitions, pretrain
from sb3_lwm.common.serialization import write_atomically
from sb3_lwm.models import Encoder
from sb3_lwm.objectives import Contrastive

STORED = Path(__file__).parent / "stored"
VECTOR_SPACES = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)


@pytest.fixture(scope="module")
def data():
    return collect_transitions(make_vec_env("CartPole-v1", 2), 2000, seed=0)


@pytest.fixture
def model_path(cartpole_model, tmp_path):
    cartpole_model.save(tmp_path / "model.lwm")
    return tmp_path / "model.lwm"


@pytest.fixture
def data_path(data, tmp_path):
    data.save(tmp_path / "data.lwm")
    return tmp_path / "data.lwm"


def edit_as_version_2(path, edit=lambda header, arrays: None):
    """Rewrite a file in the last format without a checksum, which would otherwise reveal any edit."""
    arrays = safetensors.numpy.load_file(path)
    header = json.loads(arrays.pop("header").tobytes()) | {"version": 2}
    arrays.pop("checksum", None)
    edit(header, arrays)
    safetensors.numpy.save_file(arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}, path)


def test_any_flipped_bit_is_refused(model_path, data_path):
    rng = np.random.default_rng(0)
    for path, load in ((model_path, WorldModel.load), (data_path, Transitions.load)):
        original = path.read_bytes()
        for offset in (*rng.integers(len(original), size=40), *range(0, 700, 23), *range(-500, 0, 23)):
            corrupted = bytearray(original)
            corrupted[offset] ^= 1
            path.write_bytes(corrupted)
            with pytest.raises(ValueError, match=path.name):
                load(path)


@pytest.mark.parametrize(
    "corrupt, error, message",
    [
        (lambda path: path.unlink(), FileNotFoundError, "no world model file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), ValueError, "truncated"),
        (lambda path: path.write_bytes(b""), ValueError, "truncated"),
        (lambda path: shutil.copy(STORED / "1" / "agent.zip", path), ValueError, "zip archive, such as an SB3 agent"),
        (lambda path: shutil.copy(STORED / "1" / "flat_transitions.lwm", path), ValueError, "is a transitions file"),
        (lambda path: safetensors.numpy.save_file({"weight": np.ones(1)}, path), ValueError, "header"),
    ],
)
def test_invalid_file_error_names_the_cause(corrupt, error, message, model_path):
    corrupt(model_path)
    with pytest.raises(error, match=message):
        WorldModel.load(model_path)


HEAD_WEIGHT = "weights/encoder.network.head.2.weight"


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda header, _: header.update(version=99), "newer sb3_lwm"),
        (lambda header, _: header.update(version="2"), "version must be"),
        (lambda header, _: header.update(version=3), "checksum"),
        (lambda header, _: header.pop("kind"), "kind"),
        (lambda header, _: header.pop("summary"), "summary"),
        (lambda header, _: header.update(options=None), "NoneType"),
        (lambda header, _: header["action_space"].update(n=3), "size mismatch"),
        (lambda header, _: header["options"].update(latent_dim=9), "size mismatch"),
        (lambda _, arrays: arrays.pop(HEAD_WEIGHT), "Missing key"),
        (lambda _, arrays: arrays[HEAD_WEIGHT].fill(np.nan), "head.2.weight has invalid values"),
        (lambda _, arrays: arrays[HEAD_WEIGHT][0].fill(np.inf), "head.2.weight has invalid values"),
        (lambda _, arrays: arrays["weights/reward_scale"].fill(0), "reward_scale has invalid values"),
        (lambda _, arrays: arrays[HEAD_WEIGHT][8:16].fill(0), "1024 consecutive zeros"),
    ],
)
def test_corrupt_model_without_checksum_is_refused(edit, message, model_path):
    edit_as_version_2(model_path, edit)
    with pytest.raises(ValueError, match=rf"(?s)model\.lwm.*{message}"):
        WorldModel.load(model_path)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda _, arrays: arrays["steps/targets"].fill(10**6), "targets must hold indices"),
        (lambda _, arrays: arrays["steps/sources"].fill(-1), "sources must hold indices"),
        (lambda _, arrays: arrays["steps/sources"][300:600].fill(0), "consecutive zeros"),
        (lambda _, arrays: arrays["steps/episodes"][300:600].fill(0), "episodes must"),
        (lambda _, arrays: arrays["steps/actions"].fill(2), "outside their space"),
        (lambda _, arrays: arrays["steps/rewards"][:1].fill(np.nan), "rewards has values that are not finite"),
        (lambda _, arrays: arrays["column0/rows"][5].fill(np.inf), "not finite"),
        (lambda _, arrays: arrays.pop("steps/rewards"), "rewards"),
        (lambda header, _: header["observation_space"].update(shape=[5], low=-1, high=1), r"shape \(4,\)"),
    ],
)
def test_corrupt_transitions_without_checksum_are_refused(edit, message, data_path):
    edit_as_version_2(data_path, edit)
    with pytest.raises(ValueError, match=rf"data\.lwm.*{message}"):
        Transitions.load(data_path)


@pytest.mark.parametrize(
    "name, section, changes, message",
    [
        ("flat", "options", {"net_arch": [10**6] * 3}, "size mismatch"),
        ("flat", "options", {"net_arch": [1] * 2000}, "2,000 layers"),
        ("keypoints", "options", {"n_keypoints": 10**5}, "size mismatch"),
        ("flat", "action_space", {"type": "Discrete", "n": 10**12}, "size mismatch"),
        ("grid", "observation_space", {"shape": [3, 10**6, 10**6]}, "declares spaces"),
        ("flat", "observation_space", {"type": "MultiBinary", "n": 10**12}, "declares spaces"),
        ("grid_transitions", "observation_space", {"shape": [3, 10**4, 10**4]}, "declares spaces"),
    ],
)
def test_small_file_that_declares_huge_sizes_is_refused_without_allocating(name, section, changes, message, tmp_path):
    path = Path(shutil.copy(STORED / "1" / f"{name}.lwm", tmp_path))
    load = Transitions.load if "transitions" in name else WorldModel.load
    load(path)
    edit_as_version_2(path, lambda header, _: header[section].update(changes))
    # Torch's allocations, which tracemalloc does not see, would fail at these sizes with another message
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_huge_objective_networks_are_refused_before_resuming(model_path, data):
    edit_as_version_2(model_path, lambda header, _: header.update(objective=["inverse", {"inverse_arch": [10**6] * 2}]))
    with pytest.raises(ValueError, match="stored networks lack"):
        pretrain(data, start_from=WorldModel.load(model_path))


@pytest.mark.parametrize("name", ["canary.Class", "lazy.Class", "os.system"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda header, name: header.update(encoder=name),
        lambda header, name: header.update(dynamics=name),
        lambda header, name: header.update(objective=[name, {}]),
        lambda header, name: header["options"].update(latent_dim={"__type__": "module class", "value": name}),
        lambda header, name: header["options"].update(latent_dim={"__type__": "torch", "value": name}),
    ],
    ids=["encoder", "dynamics", "objective", "class option", "function option"],
)
def test_class_name_in_a_file_causes_no_import(edit, name, model_path, data, monkeypatch):
    (model_path.parent / "canary.py").touch()
    (model_path.parent / "lazy.py").write_text("def __getattr__(name):\n    import canary")
    monkeypatch.syspath_prepend(model_path.parent)
    __import__("lazy")
    edit_as_version_2(model_path, lambda header, _: edit(header, name))
    with pytest.raises(ValueError, match=name):
        pretrain(data, start_from=pickle.loads(pickle.dumps(WorldModel.load(model_path))))
    assert "canary" not in sys.modules


class Pooling(enum.Enum):
    MEAN = 1


class ConfigurableEncoder(Encoder):
    def __init__(self, observation_space, activation_fn=nn.ReLU, postprocess=lambda latents: 2 * latents, setting=None):
        super().__init__()
        self.latent_shape, self.postprocess, self.setting = (4,), postprocess, setting
        self.layers = nn.Sequential(nn.Linear(4, 8), activation_fn(), nn.Linear(8, 4))

    def forward(self, inputs):
        return self.postprocess(self.layers(inputs))


class ConfigurableObjective(Contrastive):
    def __init__(self, model, criterion=nn.MSELoss):
        super().__init__(model)
        self.criterion = criterion()


@pytest.mark.parametrize("options", [{}, {"activation_fn": nn.Tanh}, {"activation_fn": partial(nn.LeakyReLU, 0.5)}])
def test_custom_classes_with_class_options_load_and_resume(options, data, tmp_path):
    kwargs = dict(model_kwargs={"encoder": ConfigurableEncoder, **options}, objective_kwargs={"criterion": nn.L1Loss})
    model = pretrain(data, ConfigurableObjective, n_updates=2, seed=0, device="cpu", **kwargs)
    model.save(tmp_path / "model.lwm")
    observations = data.observations(data.sources[:8])
    for loaded in (WorldModel.load(tmp_path / "model.lwm"), pickle.loads(pickle.dumps(model))):
        assert th.equal(loaded.encode(observations), model.encode(observations))
        assert pretrain(data, start_from=loaded, n_updates=1).trained_with.options == {"criterion": nn.L1Loss}


@pytest.mark.parametrize(
    "value",
    [
        *(nn.GELU, nn.LeakyReLU(0.3), F.silu, F.gelu, th.tanh, nn.init.orthogonal_, th.bfloat16, th.device("cpu")),
        *(Pooling.MEAN, Path("weights"), (3, (1, 2)), {1: {2}}, {"layers": [nn.ELU]}, np.float32(0.5), np.eye(2, dtype=int)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_option_round_trips_with_its_type(value, tmp_path):
    WorldModel(*VECTOR_SPACES, ConfigurableEncoder, setting=value).save(tmp_path / "model.lwm")
    assert repr(WorldModel.load(tmp_path / "model.lwm").encoder.network.setting) == repr(value)


def test_arbitrary_option_is_pickled_with_agents_and_passed_to_load(tmp_path):
    options, path = {"postprocess": lambda latents: latents + 5}, tmp_path / "model.lwm"
    model = WorldModel(*VECTOR_SPACES, ConfigurableEncoder, **options)
    with pytest.warns(UserWarning, match="postprocess"):
        model.save(path)
    with pytest.raises(ValueError, match="custom_objects"):
        WorldModel.load(path)
    for loaded in (
        WorldModel.load(path, custom_objects=options),
        pickle.loads(cloudpickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert th.equal(loaded.encode(np.ones((1, 4))), model.encode(np.ones((1, 4))))


def test_unpickling_imports_a_custom_objective(data, tmp_path, monkeypatch):
    (tmp_path / "user_objective.py").write_text("from sb3_lwm.objectives import Contrastive\nclass Loss(Contrastive): pass")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = pickle.dumps(pretrain(data, "user_objective.Loss", n_updates=1))
    del sys.modules["user_objective"]
    pickle.loads(pickled)
    assert "user_objective" in sys.modules


def test_local_encoder_that_cannot_be_built_on_the_meta_device_loads(data, tmp_path):
    class LocalEncoder(ConfigurableEncoder):
        def __init__(self, observation_space):
            super().__init__(observation_space, setting=th.ones(()).item())

    model = pretrain(data, model_kwargs={"encoder": LocalEncoder}, n_updates=1, seed=0)
    model.save(tmp_path / "model.lwm")
    assert th.equal(flatten_weights(WorldModel.load(tmp_path / "model.lwm")), flatten_weights(model))


@pytest.mark.parametrize("target_exists", [True, False])
def test_saving_through_a_symlink_writes_its_target(target_exists, data, tmp_path):
    (tmp_path / "link").symlink_to("target")
    if target_exists:
        (tmp_path / "target").touch()
    data.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and Transitions.load(tmp_path / "target").compute_digest() == data.compute_digest()


@pytest.mark.parametrize(
    "create", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)], ids=["FIFO", "directory", "loop"]
)
def test_special_file_is_not_replaced(create, data, tmp_path):
    create(tmp_path / "special")
    with pytest.raises(OSError, match="special"):
        data.save(tmp_path / "special")
    assert not (tmp_path / "special").is_file()


def test_permissions_are_those_of_a_plain_write(cartpole_model, model_path):
    (model_path.parent / "plain").touch()
    assert model_path.stat().st_mode == (model_path.parent / "plain").stat().st_mode
    model_path.chmod(0o640)
    cartpole_model.save(model_path)
    assert model_path.stat().st_mode & 0o777 == 0o640


def test_save_preserves_a_concurrent_writers_temporary_file(data, data_path):
    with write_atomically(data_path) as temporary:
        temporary.write_text("last")
        data.save(data_path)
    assert data_path.read_text() == "last" and list(data_path.parent.iterdir()) == [data_path]


def test_full_disk_raises_os_error_and_preserves_the_original_file(cartpole_model, model_path):
    original, limits = model_path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.lwm"):
            cartpole_model.save(model_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert model_path.read_bytes() == original and list(model_path.parent.iterdir()) == [model_path]
