"""Copy finished training runs into agents/trained, and ship each recipe's best by validation cost.

Usage: python agents/ship.py RUNS, where RUNS holds a folder <recipe>/seed-<n> for each run.
"""

import json
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
SHIPPED = HERE.parent / "qba_gym" / "agents" / "shipped"


def copy_agent(run: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for file in (run / "agent.json", *run.glob("weights-*.safetensors")):
        shutil.copy(file, target)


def validation_cost(run: Path) -> float:
    return json.loads((run / "agent.json").read_text())["validation_cost"]


def main(runs_folder: Path) -> None:
    if HERE.resolve() / "trained" in (runs_folder.resolve(), *runs_folder.resolve().parents):
        sys.exit("give the folder that the runs were trained into, not agents/trained")
    for recipe in sorted(folder for folder in runs_folder.iterdir() if any(folder.glob("seed-*"))):
        runs = sorted(recipe.glob("seed-*"))
        for run in runs:
            copy_agent(run, HERE / "trained" / recipe.name / run.name)
        if (HERE / f"{recipe.name}.toml").exists():  # the others are kept, but not shipped
            best = min(runs, key=validation_cost)
            copy_agent(best, SHIPPED / recipe.name)
            print(f"{recipe.name}: {best.name}, validation cost {validation_cost(best):.4g}")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
