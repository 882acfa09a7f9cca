"""Git repositories for tests."""

import os
import subprocess

from tests.support.checkouts import WEEKS, write_files
from tests.support.datasets import require_program


def run_git(directory, *arguments, day=WEEKS[0]):
    identity = {f"GIT_{role}_{key}": "hub" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    environment = os.environ | identity | {"GIT_COMMITTER_DATE": f"{day}T12:00:00Z"}
    command = [require_program("git"), "-C", directory, *arguments]
    subprocess.run(command, env=environment, check=True, capture_output=True)


def commit_files(directory, files, day=WEEKS[0]):
    write_files(directory, files)
    for arguments in (["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "Update"]):
        run_git(directory, *arguments, day=day)
