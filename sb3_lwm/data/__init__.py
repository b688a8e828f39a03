from sb3_lwm.data.batch import Batch
from sb3_lwm.data.step import Step
from sb3_lwm.data.transitions import Transitions, TransitionStore

__all__ = ["Batch", "Step", "TransitionStore", "Transitions"]
