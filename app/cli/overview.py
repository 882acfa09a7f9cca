"""What `push` and `demo` set up and print once a hub has its data."""

from hubscore.app.cli.client import ServiceClient, stdout
from hubscore.engine.reports.descriptions import format_method
from hubscore.schemas.formatting import join_names
from hubscore.schemas.hubs import HubInfo


def create_default_analyses(client: ServiceClient, enabled: bool | None = None) -> None:
    """Create the default analyses. `enabled=None` means on a hub's first push only, which the service tracks."""
    when = "first" if enabled is None else "now" if enabled else "never"
    if created := client.request_json("POST", f"{client.hub_path}/default-analyses", params={"when": when})["created"]:
        stdout.print(f"Standing analyses set up: {', '.join(created)}. They run again whenever the hub changes.")


def print_overview(client: ServiceClient, hub: HubInfo) -> None:
    """Print the hub's members, ensemble, baseline and observation counts."""
    latest = f" in round {hub.rounds[-1]}" if hub.rounds else ""
    stdout.print(f"Members: {len(hub.members)}{latest}, of {len(hub.models)} models in all. {hub.membership}")
    if excluded := [model for model in hub.non_members if hub.model_metadata.get(model, {}).get("designated_model")]:
        stdout.print(f"  Designated, but excluded by the hub's non_members: {join_names(excluded, 3)}.")
    if hub.baseline:
        stdout.print(f"Baseline: {hub.baseline}{_format_origin(hub, 'baseline')}.")
    counts = [f"{info.n_observations:,} in {name}" for name, info in hub.observations.items() if info.n_observations]
    no_observations = "none, so nothing can be scored. If they are in a non-standard file, pass --observations FILE"
    stdout.print(f"Observations: {', '.join(counts) or no_observations}.")
    stdout.print(f"The hub is at revision {hub.revision}: {client.url}/hubs/{hub.name}")
    stdout.print(f"Ensemble: {_describe_ensemble(hub)}")
    if ensemble := hub.ensemble:
        details = {
            "Included in some rounds, though not designated": ensemble.added,
            "Omitted in some rounds, though designated": ensemble.removed,
            "Rounds with a target that no members reproduce, so that the metadata decides": ensemble.unexplained_rounds[
                ::-1
            ],
        }
        for label, names in details.items():
            if names:
                stdout.print(f"  {label}: {join_names(names)}.")


def _format_origin(hub: HubInfo, name: str) -> str:
    return " (inferred)" if name in hub.worked_out else ""


def _describe_ensemble(hub: HubInfo) -> str:
    ensemble = hub.ensemble
    if not ensemble:
        return "no published one could be rebuilt, so jobs take the mean of the members."
    method = format_method(ensemble.ensemble_fun, ensemble.agg_fun)
    text = f"{ensemble.model_id or 'not published'}, the {method} of the members{_format_origin(hub, 'ensemble')}."
    if ensemble.agreement is None:
        return text
    rounds = f"{ensemble.n_rounds} round{'s' * (ensemble.n_rounds != 1)}"
    return f"{text} That reproduces {ensemble.agreement:.1%} of its values in {rounds}."
