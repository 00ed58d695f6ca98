# The public names. __init__.py reads this file, which must use relative imports.
from . import agents as agents
from . import baselines as baselines
from . import envs as envs
from . import routers as routers
from . import scenario as scenario
from . import surrogate as surrogate
from .calibration.estimating import estimate as estimate
from .calibration.measured_run import calibrate as calibrate
from .evaluation.capacity import capacity as capacity
from .evaluation.comparison import compare as compare
from .evaluation.comparison_plot import plot_comparison as plot_comparison
from .evaluation.simulation import evaluate as evaluate
from .evaluation.simulation import simulate as simulate
from .policies.agent import Agent as Agent
from .recommendation.search import recommend as recommend
from .sweeps.grid import sweep as sweep
from .sweeps.tuning import tune as tune
from .tasks.bars import bar as bar
from .tasks.scoring import score as score
from .workloads.traces.errors import TraceError as TraceError
from .workloads.traces.load import load_trace as load_trace

__version__: str
