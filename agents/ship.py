"""Ship each recipe's best run by validation cost.

Usage: python agents/ship.py RUNS, where RUNS holds a folder <recipe>/seed-<n> for each run.
"""

import json
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
SHIPPED = HERE.parent / "qba_gym" / "agents" / "shipped"


def validation_cost(run):
    return json.loads((run / "agent.json").read_text())["validation_cost"]


def main(folder):
    for recipe in sorted(HERE.glob("*.toml")):
        if runs := sorted(Path(folder, recipe.stem).glob("seed-*")):
            best, target = min(runs, key=validation_cost), SHIPPED / recipe.stem
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir()
            for file in (best / "agent.json", *best.glob("weights-*.safetensors")):
                shutil.copy(file, target)
            print(f"{recipe.stem}: {best.name} of {len(runs)}, validation cost {validation_cost(best):.4g}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
