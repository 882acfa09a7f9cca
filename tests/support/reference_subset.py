"""Reference implementation of subset optimisation, one cell and size at a time, and seeded test hubs."""

import datetime as dt
from collections import defaultdict

import numpy as np
import polars as pl

from hubscore.engine.combination.combine import combine_forecasts

NON_TASK_COLUMNS = ("model_id", "output_type", "output_type_id", "value")
WIS_LEVELS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
HUB_LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
ROUNDS = [dt.date(2025, 1, 4) + dt.timedelta(weeks=week) for week in range(8)]
AGGREGATORS = {
    "mean": np.mean,
    "median": np.median,
    "geometric_mean": lambda x, axis: np.exp(np.log(x).mean(axis)),
    "linear_pool": lambda x, axis: combine_forecasts(x, "linear_pool", "quantile", levels=HUB_LEVELS),
}


def generate_calibration(seed, members=9, targets=("cases", "deaths"), gaps=0.2, ids=lambda m: range(1, 5)):
    """Generate small counts, so that most draws tie. `ids` maps a member index to its draw ids."""
    rng = np.random.default_rng(seed)
    rows, oracle = [], []
    scale = rng.lognormal(0, 0.5, members)
    for target in targets:
        for week, day in enumerate(ROUNDS):
            rate = 1 + 2 * week
            if week < 3 or rng.random() > gaps:
                oracle.append((target, day, float(rng.poisson(rate) + week)))
            for m in range(members):
                if week < 3 or rng.random() > gaps:
                    draw_ids = [i for k, i in enumerate(ids(m)) if k == week % 2 or rng.random() > gaps]
                    rows += [
                        (f"m{m:02d}", target, day, "sample", str(i), float(rng.poisson(rate * scale[m])))
                        for i in draw_ids
                    ]
    task = ["target", "target_end_date"]
    return (
        pl.DataFrame(rows, ["model_id", *task, *NON_TASK_COLUMNS[1:]], orient="row"),
        pl.DataFrame(oracle, [*task, "oracle_value"], orient="row"),
        {f"m{m:02d}": float(rng.uniform(-104, -100)) for m in range(members)},
    )


def generate_hub(seed, output_type="quantile", models=6, gaps=0.25):
    """Generate weekly rounds with two horizons. The last target date is unobserved."""
    rng = np.random.default_rng(seed)
    days = [*ROUNDS, ROUNDS[-1] + dt.timedelta(weeks=1)]
    sizes = {"cases": 100, "deaths": 5}
    truth = {(target, day): size * rng.uniform(1, 3) for target, size in sizes.items() for day in days}
    bias, rows = rng.normal(0, 0.3, models), []
    ids = [str(level) for level in HUB_LEVELS] if output_type == "quantile" else [None]
    spread = np.exp(HUB_LEVELS - 0.5) if output_type == "quantile" else np.ones(1)
    for m in range(models):
        for week, round_ in enumerate(ROUNDS):
            for target in sizes:
                for day in days[week : week + 2]:
                    if rng.random() >= gaps:
                        values = truth[target, day] * rng.lognormal(bias[m], 0.2) * spread
                        rows += [
                            (f"m{m}", round_, target, day, output_type, *pair) for pair in zip(ids, values, strict=True)
                        ]
    names = ["model_id", "reference_date", "target", "target_end_date", *NON_TASK_COLUMNS[1:]]
    oracle = [(*key, value) for key, value in truth.items() if key[1] != days[-1]]
    return (
        pl.DataFrame(rows, names, orient="row", schema_overrides={"output_type_id": pl.String}),
        pl.DataFrame(oracle, ["target", "target_end_date", "oracle_value"], orient="row"),
    )


def group_by_task(rows):
    """Return `{task: {model: {id: value}}}`, where a task is `(..., target, target date)`."""
    tasks = defaultdict(lambda: defaultdict(dict))
    for row in rows.iter_rows(named=True):
        task = tuple(value for name, value in row.items() if name not in NON_TASK_COLUMNS)
        tasks[task][row["model_id"]][row["output_type_id"]] = row["value"]
    return {task: dict(models) for task, models in tasks.items()}


def index_observations(oracle):
    return {(target, day): value for target, day, value in oracle.iter_rows()}


def compute_weights(likelihoods, weighting):
    d = -2 * (np.array(likelihoods) - max(likelihoods))
    if weighting == "saturated":
        w = np.exp(-0.5 * np.minimum(d, 4))
    elif weighting == "tempered" and d.max() >= 1e-6:
        w = np.exp(np.log(1e-15) * d / d.max())
    else:
        w = np.ones(len(d))
    return w / w.sum()


def compute_quantiles(values, w, levels):
    """Return weighted quantiles of sorted `values`."""
    return np.interp(levels, (np.cumsum(w) - w / 2) / w.sum(), values)


def pool_draws(rows, ranked, w):
    """Return each cell's sorted draws and their weights, for the members in `ranked`."""
    ids = {}
    for model in ranked:
        draw_ids = set(rows.filter(model_id=model)["output_type_id"])
        ids[model] = sorted(draw_ids, key=lambda name: (len(name), name))
    max_draws = {model: max(len(models.get(model, {})) for models in group_by_task(rows).values()) for model in ranked}
    pooled = {}
    for task, models in group_by_task(rows).items():
        draws = sorted(
            (value, ids[model].index(i), rank, w[rank] / max_draws[model])
            for rank, model in enumerate(ranked)
            for i, value in models.get(model, {}).items()
        )
        if draws:
            pooled[task] = np.array(draws)[:, 0], np.array(draws)[:, 3]
    return pooled


def compute_wis(q, y, levels):
    return np.mean(2 * ((y <= q) - levels) * (q - y))


def evaluate_predictions(predictions, observed, objective, levels, by_tasks=False):
    """Return the metrics. `predictions` is `{task: (centre, quantiles)}`; `observed` has all scored tasks."""
    row = {"score": 0.0}
    for target in {task[-2] for task in observed}:
        target_observed = {task: y for task, y in observed.items() if task[-2] == target}
        tasks = [task for task in target_observed if task in predictions]
        c, y = np.array([predictions[task][0] for task in tasks]), np.array([target_observed[task] for task in tasks])
        r2, bias, mae = np.corrcoef(c, y)[0, 1] ** 2, c.mean() / y.mean(), np.abs(c - y).mean()
        row |= {f"r2_{target}": r2, f"bias_{target}": bias, f"mae_{target}": mae}
        weight = len(target_observed) / len(observed) if by_tasks else 1
        if objective == "r2_bias":
            row["score"] += weight * (r2 - 0.5 * (abs(np.log(bias)) if bias > 0 else 10))
        else:
            losses = (
                [compute_wis(predictions[t][1], target_observed[t], levels) for t in tasks]
                if objective == "wis"
                else mae
            )
            row["score"] -= weight * np.mean(losses) / np.mean(list(target_observed.values()))
    return row


def evaluate_calibration(rows, oracle, likelihoods, n, objective="mae", weighting="saturated", central_method=None):
    ranked = sorted(likelihoods, key=lambda model: (-likelihoods[model], model))[:n]
    if isinstance(weighting, dict):
        w = np.array([weighting[model] for model in ranked]) / sum(weighting[model] for model in ranked)
    else:
        w = compute_weights([likelihoods[model] for model in ranked], weighting)
    predictions = {}
    for task, (values, draw_weights) in pool_draws(rows, ranked, w).items():
        q = compute_quantiles(values, draw_weights, WIS_LEVELS)
        uses_mean = (central_method or {}).get(task[0]) == "mean"
        predictions[task] = (np.average(values, weights=draw_weights) if uses_mean else q[2], q)
    return {
        "n": n,
        "ess": 1 / (w**2).sum(),
        **evaluate_predictions(predictions, index_observations(oracle), objective, WIS_LEVELS),
    }


class ReferenceHub:
    """A subset of a hub's tasks, with the candidates in order of relative skill."""

    def __init__(self, rows, oracle, candidates=None):
        self.output_type = rows["output_type"][0]
        self.tasks = {
            task: {model: np.array(list(values.values())) for model, values in models.items()}
            for task, models in group_by_task(rows).items()
        }
        oracle_values = index_observations(oracle)
        self.observed = {task: oracle_values[task[-2:]] for task in self.tasks if task[-2:] in oracle_values}
        by_target = [[task for task in self.observed if task[1] == name] for name in ("cases", "deaths")]
        self.coverage = {
            model: max(
                np.mean([model in self.tasks[task] for task in target_tasks])
                for target_tasks in by_target
                if target_tasks
            )
            for model in set(rows["model_id"])
        }
        self.candidates = candidates
        if candidates is None:
            models = sorted(model for model, fraction in self.coverage.items() if fraction >= 0.5)
            self.skill = {model: self.compute_relative_skill(model, models) for model in models}
            self.candidates = sorted(models, key=self.skill.get)

    def score_forecast(self, model, task):
        values, y = self.tasks[task][model], self.observed[task]
        if self.output_type == "quantile":
            return compute_wis(values, y, HUB_LEVELS)
        return abs(values[0] - y) ** (2 if self.output_type == "mean" else 1)

    def compute_relative_skill(self, model, models):
        by_target, counts = [], []
        for target in ("cases", "deaths"):
            ratios = []
            for other in models:
                shared_tasks = [t for t in self.observed if t[1] == target and {model, other} <= self.tasks[t].keys()]
                if shared_tasks:
                    model_score, other_score = (
                        sum(self.score_forecast(m, task) for task in shared_tasks) for m in (model, other)
                    )
                    ratios.append(model_score / other_score)
            by_target.append(np.log(ratios).mean())
            counts.append(sum(t[1] == target and bool(self.tasks[t].keys() & set(models)) for t in self.observed))
        return np.exp(np.average(by_target, weights=counts))

    def build_ensemble(self, members, agg_fun="mean"):
        ensemble = {}
        for task, models in self.tasks.items():
            present = [m for m in members if m in models] or [m for m in self.candidates if m in models][:1]
            if present:
                ensemble[task] = AGGREGATORS[agg_fun](np.array([models[m] for m in present]), axis=0)
        return ensemble

    def evaluate_members(self, members, objective="wis", agg_fun="mean"):
        predictions = {task: (q[len(q) // 2], q) for task, q in self.build_ensemble(members, agg_fun).items()}
        scored = {task: y for task, y in self.observed.items() if task in predictions}
        fallback_count = sum(not self.tasks[task].keys() & set(members) for task in scored)
        return {
            "n": len(members),
            "n_stand_ins": fallback_count,
            **evaluate_predictions(predictions, scored, objective, HUB_LEVELS, True),
        }

    def compute_greedy_order(self, objective, agg_fun):
        order = []
        while remaining := [model for model in self.candidates if model not in order]:
            order.append(
                max(remaining, key=lambda model: self.evaluate_members([*order, model], objective, agg_fun)["score"])
            )
        return order
