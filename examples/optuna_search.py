"""Search MAML's inner and outer rate on sinusoids with Optuna. Each trial is an ordinary run.

The search sees validation scores only, so the best trial's test score is still an honest one.
Run it again to add trials to the same study.

    pip install optuna
    python examples/optuna_search.py
"""

from collections.abc import Sequence
from pathlib import Path

import optuna

import maml


def main(
    trials: int = 12, folder: Path = Path("outputs/optuna"), overrides: Sequence[str] = ("trainer.steps=500",)
) -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        config = maml.compose_config(["task=sinusoid", *overrides])
        config.algorithm.inner_lr = trial.suggest_float("inner_lr", 1e-3, 3e-2, log=True)
        config.optimizer.lr = trial.suggest_float("outer_lr", 1e-4, 1e-2, log=True)
        result = maml.train(config, folder / str(trial.number))
        trial.set_user_attr("test_loss", result["test/loss"])
        return result["validation/score"]

    folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name="sinusoid",
        storage=f"sqlite:///{folder / 'study.db'}",
        direction="maximize",
        load_if_exists=True,
    )
    # A run that diverges raises UserError. Its trial fails, and the search goes on.
    study.optimize(objective, n_trials=trials, catch=maml.UserError)
    best = study.best_trial
    print(f"\nBest on validation: trial {best.number}, {best.params}")
    print(f"Its mean squared error on the test tasks: {best.user_attrs['test_loss']}")
    return study


if __name__ == "__main__":
    main()
