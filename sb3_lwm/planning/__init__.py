from sb3_lwm.planning.mppi import MPPI
from sb3_lwm.planning.search import GraphSearch

__all__ = ["MPPI", "GraphSearch"]
