"""The examples in the README and the manual run verbatim."""

import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from polars.testing import assert_frame_equal

from hubscore.app.embedded_postgres import find_postgres_binaries
from hubscore.app.settings import Settings
from tests.support.datasets import LOMO, ORACLE, ROOT, ROWS, require_program, require_real_hub
from tests.support.documents import read_code_block
from tests.support.harness import ADMIN_TOKEN, LoggedProcess, ServiceStack, ServiceTestClient, build_environment


def run_shell(script, **options):
    process = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_demo_runs_the_walkthrough_and_stops_on_sigint(tmp_path):
    require_program("curl")
    data = tmp_path / "data"
    demo = LoggedProcess(
        ["make", "demo", "ARGS=--port 0"], tmp_path / "log", build_environment(data_dir=data), cwd=ROOT
    )
    try:
        demo.wait_for_output("Ctrl-C stops everything")
        reports = re.findall(r"Report: (\S+)", demo.output)
        assert len(reports) == 4 and all(ServiceTestClient(demo.url, None).get(url).is_success for url in reports)
        assert run_shell(re.search("Try: (.*)", demo.output)[1]).startswith("model_id,importance,")
        script = read_code_block("docs/api.md", "With curl", "sh")
        output = run_shell(script.replace("http://127.0.0.1:8000", demo.url).replace(".hubscore", str(data)), cwd=ROOT)
        assert "about:blank" not in output and output.count("\ncedar-gbm,") == 2
        assert '{"rows":[{"model_id":"cedar-gbm"' in output
        postgres = psutil.Process(int((data / "postgres/postmaster.pid").read_text().split()[0]))
        processes = [postgres, *psutil.Process(demo.popen.pid).children(recursive=True)]
    finally:
        demo.send_signal(signal.SIGINT, group=True)
        demo.popen.wait(60)
    psutil.wait_procs(processes, timeout=2)
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert "Traceback" not in demo.output


def test_readme_weekly_workflow(stack, tmp_path):
    published, work_directory = tmp_path / "published", tmp_path / "hubscore"
    shutil.copytree(require_real_hub("covid"), published)
    last_round = max(path.name[:10] for path in published.glob("model-output/*/2*"))
    git = f"{require_program('git')} -c user.name=hub -c user.email=hub@example.org"
    run_shell(f"{git} init -q && {git} add . ':!model-output/*/{last_round}*' && {git} commit -qm weeks", cwd=published)
    (work_directory / ".hubscore").mkdir(parents=True)
    (work_directory / ".hubscore/admin-token").write_text(ADMIN_TOKEN)
    (work_directory / ".venv").symlink_to(sys.prefix)
    url = stack.start_server(worker_count=1).url
    script = read_code_block("README.md", "A hub's week", "sh").replace("http://127.0.0.1:8000", url)
    script = re.sub(r"https://github\S+", published.as_uri(), script)
    new_week = f"{git} -C {published} add . && {git} -C {published} commit -qm week"
    output = run_shell(script.replace("git -C ../covid pull", f"{new_week}\ngit -C ../covid pull"), cwd=work_directory)
    assert "CovidHub-ensemble" in output and f"{url}/hubs/covid" in output and "relative_importance" in output
    [submission] = (tmp_path / "next-week").glob("*-trained.csv")
    assert submission.name[:10] < last_round
    assert ServiceTestClient(url).get_frame("/v1/hubs/covid/submissions")["round"].max() == last_round


def test_notebook_example(capsys):
    exec(read_code_block("README.md", "In a notebook", "python"), {})
    assert "upper" in capsys.readouterr().out


@pytest.mark.parametrize("heading", ["GitHub Actions", "Checking pull requests"])
def test_github_workflow_passes_actionlint(heading):
    workflow = read_code_block("docs/automation.md", heading, "yaml")
    process = subprocess.run([require_program("actionlint"), "-"], input=workflow, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_backup_and_restore(cluster, stack, tmp_path):
    old, worker = ServiceTestClient(stack.start_server().url), stack.start_process("worker")
    hub = old.create_hub(ROWS, ORACLE)
    finished, token = old.run_job(hub, LOMO), old.create_token(hub, "write")
    worker.kill()
    queued = old.submit_job(hub, LOMO)
    with ServiceStack(cluster, tmp_path) as restored:
        urls = {"HUBSCORE_DATABASE_URL": stack.database_url, "NEW_DATABASE_URL": restored.database_url}
        path = f"{find_postgres_binaries()}{os.pathsep}{os.environ['PATH']}"
        run_shell(
            read_code_block("docs/operations.md", "Backup and restore", "sh"), env={**urls, "PATH": path}, cwd=tmp_path
        )
        new = ServiceTestClient(restored.start_server(worker_count=1).url, token)
        assert_frame_equal(new.get_frame(f"{hub}/model-output"), old.get_frame(f"{hub}/model-output"))
        for job in (finished, new.get_job(queued, wait=60), new.run_job(hub, LOMO)):
            assert_frame_equal(new.get_table(job, "importance"), old.get_table(finished, "importance"))


def test_every_setting_is_documented():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("operations", "jobs", "automation"))
    assert [name for name in Settings.model_fields if not re.search(f"`(HUBSCORE_)?{name.upper()}`", manual)] == []


def test_links_resolve_to_files_and_headings():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
