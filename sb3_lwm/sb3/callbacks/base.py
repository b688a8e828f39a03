import inspect
from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback

from sb3_lwm.sb3.attributes import HAS_NORMALIZED_OBSERVATIONS


class ConfigurableCallback(BaseCallback):
    """A callback that records its constructor's arguments, so that each tuning trial can build a new instance."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        callback = super().__new__(cls)
        callback._arguments = args, kwargs
        return callback

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        HAS_NORMALIZED_OBSERVATIONS.set(self.model, getattr(self.model.get_vec_normalize_env(), "norm_obs", False))
        super().on_training_start(locals_, globals_)

    def get_arguments(self) -> dict[str, Any]:
        """:return: the arguments that were passed to the constructor, by name"""
        args, kwargs = self._arguments
        return dict(zip(inspect.signature(self.__init__).parameters, args, strict=False)) | kwargs  # type: ignore[misc]
