"""The Gymnasium environments and their action wrappers."""

from qba_gym.envs.admission import AdmissionEnv
from qba_gym.envs.routing import RoutingEnv
from qba_gym.envs.serving import ServingEnv
from qba_gym.envs.wrappers import BoxAction, FlatAction

__all__ = ["AdmissionEnv", "BoxAction", "FlatAction", "RoutingEnv", "ServingEnv"]
