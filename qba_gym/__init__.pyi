# The public names. __init__.py reads this file, which must use relative imports.
from . import agents as agents
from . import baselines as baselines
from . import envs as envs
from . import routers as routers
from . import scenario as scenario
from . import surrogate as surrogate
from .envs.agent import Agent as Agent
from .experiments.comparison import compare as compare
from .experiments.evaluation import evaluate as evaluate
from .experiments.evaluation import simulate as simulate
from .experiments.plots import plot_comparison as plot_comparison
from .experiments.scoring import score as score
from .experiments.sweeps import sweep as sweep
from .experiments.tuning import bar as bar
from .experiments.tuning import tune as tune
from .sizing.calibrating import calibrate as calibrate
from .sizing.capacity import capacity as capacity
from .sizing.estimating import estimate as estimate
from .sizing.planning import plan as plan
from .sizing.recommending import recommend as recommend
from .traffic.traces.errors import TraceError as TraceError
from .traffic.traces.reading import load_trace as load_trace

__version__: str
