"""The pages' controls, addresses and layout in a real browser."""

import re
from datetime import date

import polars as pl
import pytest

from hubscore.engine import synthetic_hub
from tests.support.browser_helpers import (
    VIEWPORT_WIDTHS,
    click_and_wait,
    download_records,
    find_table,
    get_stat,
    visit_page,
    wait_for_charts,
)
from tests.support.page_cases import (
    FAULT_ROUNDS,
    NEW_SEASON,
    OLD_SEASON,
    SEASONS_HUB,
    TWINS,
    get_faults_hub,
    get_seasons_hub,
    wait_for_analyses,
)

SKILL, IMPORTANCE = "Relative WIS (lower is better): Skill", "Importance (%, higher is better): Value"


def press_show(page):
    return click_and_wait(page, page.get_by_role("button", name="Show"))


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
def test_answers_are_on_the_first_screen(api, page, width):
    visit_page(page, get_seasons_hub(api), width)
    for name in (
        "Best model",
        "Whom to add",
        "Whom to drop",
        "Most alike",
        *["Latest file", "Agreement"] * (width > 760),
    ):
        box = page.locator(".stats > div", has_text=name).first.locator(".value").bounding_box()
        assert box["y"] + box["height"] <= 800, name
    assert get_stat(page, "Best model")[0] == next(
        name for name in download_records(page, "The leading models") if name != "demohub-ensemble"
    )


@pytest.mark.parametrize(
    ("season", "scale"), [(OLD_SEASON, "log"), (NEW_SEASON, "log"), (OLD_SEASON, "natural"), ("all", "natural")]
)
def test_anonymous_reader_switches_season_and_scale(api, page, season, scale):
    hub = get_seasons_hub(api)
    assert f"season {NEW_SEASON} · natural scale" in visit_page(page, f"{hub}/leaderboard")
    page.select_option("[name=season]", season)
    page.select_option("[name=scale]", scale)
    assert "without location Dunmore" in press_show(page) and f"scale={scale}" in page.url and "season=" in page.url
    # Separate jobs give the expected values, so that these do not come from the code that the page uses.
    options = {"exclude": {"location": ["04"]}} | ({"transform": {"fun": "log1p"}} if scale == "log" else {})
    rounds = {OLD_SEASON: SEASONS_HUB.rounds[:18], NEW_SEASON: SEASONS_HUB.rounds[18:], "all": SEASONS_HUB.rounds}
    options["filter"] = {"reference_date": rounds[season]}
    board = download_records(page, "Leaderboard")
    skill = api.get_table(api.run_job(f"/v1{hub}", {"kind": "scores", **options}), "scores/aggregate", relative="wis")
    actual = {model: float(row[SKILL]) for model, row in board.items()}
    assert actual == pytest.approx(dict(skill["model_id", "wis_relative_skill"].rows()), abs=0.0051)
    importance = api.get_table(api.run_job(f"/v1{hub}", {"kind": "importance", **options}), "importance/aggregate")
    actual = {model: float(row[IMPORTANCE]) / 100 for model, row in board.items() if row[IMPORTANCE]}
    assert actual == pytest.approx(dict(importance["model_id", "relative_importance"].rows()), abs=5.1e-5)


@pytest.mark.parametrize(
    "path",
    [
        "{}",
        "{}/leaderboard",
        "{}/membership",
        "{}/model",
        "/v1{}/analyses/scores/report",
        "/v1{}/analyses/importance/report",
    ],
)
def test_headings_and_downloads_state_target_season_and_scale(api, page, path):
    visit_page(page, f"{path.format(get_seasons_hub(api))}?season={OLD_SEASON}&scale=log&model_id=beech-seir")
    unscored = [
        "terms",
        "about",
        "what-was-excluded",
        "calibration",
        "forecasts-and-what-happened",
        "agreement-with-the-published-ensemble",
    ]
    sections = page.locator("main > section" + "".join(f":not(#{name})" for name in unscored))
    context = f"Weekly hospital admissions (synthetic) · season {OLD_SEASON} · log scale"
    assert set(sections.locator("h2 small").all_inner_texts()) == {context} and context in page.title()
    names = sections.locator(".download, .chart").evaluate_all(
        "all => all.map(node => node.download ?? node.dataset.file)"
    )
    assert names and all(f"wk-inc-hosp-season-{OLD_SEASON}-log-scale" in name for name in names)
    for link in page.locator(".tabs a, tbody a").evaluate_all("links => links.map(link => link.search)"):
        assert f"season={OLD_SEASON}&scale=log" in link


def test_changes_survive_the_renaming_of_a_season_at_new_year(api, page):
    rows, oracle = synthetic_hub(models=3, locations=1, rounds=3, first_round=date(2025, 12, 20))
    hub = api.create_hub(rows.filter(pl.col("reference_date") < date(2026, 1, 1)), oracle, public=True)
    api.request_json("PUT", f"{hub}/analyses/scores", json={"kind": "scores"}, params={"wait": 120})
    api.upload_rows(hub, rows)
    wait_for_analyses(api, hub)
    text = visit_page(page, f"{hub.removeprefix('/v1')}/leaderboard")
    assert "season 2025/26" in text and "Changes are since the round 2025-12-27" in text


def test_excluded_location_is_shown_when_selected(api, page):
    text = visit_page(page, f"{get_seasons_hub(api)}/leaderboard?location=01&location=04")
    assert "Ashford, Dunmore" in text and "without" not in page.inner_text(".scope")


def test_rounds_in_the_address_select_their_season(api, page):
    hub, rounds = get_seasons_hub(api), SEASONS_HUB.rounds
    assert f"season {OLD_SEASON} ·" in visit_page(page, f"{hub}?to={rounds[9]}")
    page.select_option("[name=season]", NEW_SEASON)
    assert f"25 rounds, {rounds[18]}" in press_show(page)
    assert "all seasons ·" in visit_page(page, f"{hub}?from={rounds[9]}&to={rounds[20]}")


@pytest.mark.parametrize("is_restored", [False, True])
def test_controls_match_the_results_after_back(api, page, is_restored):
    visit_page(page, f"{get_seasons_hub(api)}/leaderboard?horizon=1")
    page.select_option("[name=season]", OLD_SEASON)
    page.click("#horizon-summary")
    page.check("[name=horizon][value='2']")
    if is_restored:  # automated Chromium has no back/forward cache, which would send this event
        page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
    else:
        assert "horizons 1, 2" in press_show(page)
        page.go_back()
    assert f"season {NEW_SEASON}" in wait_for_charts(page) and page.input_value("[name=season]") == ""
    assert page.locator("[name=horizon]:checked").count() == 1 and page.inner_text("#horizon-summary") == "1 of 4"


def test_show_and_draw_keep_each_others_choices(api, page):
    round_ = SEASONS_HUB.rounds[-5]
    visit_page(page, f"{get_seasons_hub(api)}/ensemble?to={round_}")
    page.select_option("[name=place]", label="Coldwater")
    assert f"for the round {round_}" in click_and_wait(page, page.get_by_role("button", name="Draw"))
    page.select_option("select[name=to]", SEASONS_HUB.rounds[-2])
    assert f"for the round {SEASONS_HUB.rounds[-2]}" in press_show(page)
    assert page.get_by_label("Chart: Coldwater").count() == 1


@pytest.mark.parametrize("path", ["{}/leaderboard", "/v1{}/analyses/scores/report"])
def test_reversed_range_is_swapped_with_a_notice(api, page, path):
    first, last = FAULT_ROUNDS[2], FAULT_ROUNDS[8]
    text = visit_page(page, f"{path.format(get_faults_hub(api))}?from={last}&to={first}")
    assert "so they were swapped" in text and f"7 rounds, {first} to {last}" in text
    assert page.input_value("[name=from]") == first and find_table(page, "Leaderboard").count() == 1


@pytest.mark.parametrize(
    "path", ["{}", "{}/leaderboard", "{}/membership", "{}/ensemble", "/v1{}/analyses/scores/report"]
)
def test_location_that_the_new_target_lacks_is_named(api, page, path):
    visit_page(page, f"{path.format(get_faults_hub(api))}?location=03")
    page.select_option("[name=target]", "wk inc death")
    assert re.search("No .* has the location 03", press_show(page))
    assert "location 03" not in click_and_wait(page, page.get_by_role("link", name="Reset"))
    assert page.input_value("[name=target]") == "wk inc death"


def test_unknown_values_and_empty_combinations_are_explained(api, page):
    hub = get_faults_hub(api)
    text = visit_page(page, f"{hub}/leaderboard?target=gone&season=1999&scale=cubic")
    assert all(phrase in text for phrase in ("no target gone", "no season 1999", "no cubic scale", "Relative WIS"))
    text = visit_page(page, f"{hub}/leaderboard?from={FAULT_ROUNDS[-1]}&horizon=4")
    assert "has the chosen rounds, horizons and locations together" in text


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
def test_names_are_whole_and_wrap_only_at_separators(api, page, width):
    visit_page(page, f"{get_faults_hub(api)}/leaderboard", width)
    for title in ("Skill", "Importance"):
        ticks = page.get_by_label(f"Chart: {title}", exact=True).locator(".ytick")
        assert set(TWINS) <= set(ticks.all_text_contents())
        assert all(line.endswith(("_", "-")) for line in ticks.locator("tspan:not(:last-child)").all_text_contents())
    characters_before_breaks = page.get_by_role("link", name=TWINS[0]).first.evaluate("""link => {
        const walker = document.createTreeWalker(link, NodeFilter.SHOW_TEXT), characters = [];
        while (walker.nextNode()) for (let i = 0; i < walker.currentNode.length; i++) {
            const range = new Range();
            range.setStart(walker.currentNode, i), range.setEnd(walker.currentNode, i + 1);
            characters.push([range.toString(), [...range.getClientRects()].at(-1).top]);
        }
        return characters.filter(([, top], i) => characters[i + 1]?.[1] > top).map(([text]) => text);
    }""")
    assert set(characters_before_breaks) <= {"_", "-"} and bool(characters_before_breaks) == (width == 390)


@pytest.mark.parametrize("path", ["ensemble", "model?model_id=beech-seir&season=all", "membership"])
def test_ticks_and_toolbar_leave_room_on_a_phone(api, page, path):
    visit_page(page, f"{get_seasons_hub(api)}/{path}", 390)  # also fails if a label lies under the toolbar
    gaps = page.locator(".chart").evaluate_all("""charts => charts.flatMap(chart => {
        const ticks = [...chart.querySelectorAll(".xtick text")].filter(node => node.style.visibility !== "hidden");
        const boxes = ticks.map(node => node.getBoundingClientRect());
        return boxes.slice(1).map((box, i) => box.left - boxes[i].right);
    })""")
    assert gaps and min(gaps) >= 3


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/hubs/two%20words", "'two words' is not a valid name"),
        ("{}/model", "lacks the parameter model_id"),
        ("{}/nowhere", "nothing at this address"),
        ("/v1{}/analyses/a%20b/report", "'a b' is not a valid name"),
    ],
)
def test_error_pages_use_words(api, page, path, expected):
    assert page.goto(path.format(get_seasons_hub(api))).status in (404, 422)
    text = page.inner_text("main")
    assert expected in text and not re.search(r"\^|\[A-Z|\b4\d\d\b|Unprocessable", text)
