"""The Gymnasium environments and their action wrappers."""

from qba_gym.envs.single import AdmissionEnv, RoutingEnv, ServingEnv, TuneKEnv
from qba_gym.envs.wrappers import BoxAction, FlatAction

__all__ = ["AdmissionEnv", "BoxAction", "FlatAction", "RoutingEnv", "ServingEnv", "TuneKEnv"]
