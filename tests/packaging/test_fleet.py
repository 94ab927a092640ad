"""The manual's command for a whole job, with the real ClusterShell. Scripts stand in for sacct and acmctl."""

import os
import subprocess

from tests.packaging.packages import in_manual, require

# Every second node, so that Slurm could not shorten the list. It is over 1,000 characters long.
SCATTERED = [f"{number:05}" for number in range(1, 400, 2)]
# A job array as `sacct -nXP -o JobIDRaw,NodeList` lists it: each task has an ID of its own, and one has not started.
ARRAY = f"4712|node[{','.join(SCATTERED)}]\n4713|gpu[1-2],node00001\n4711|None assigned\n"
STAND_INS = {
    "sacct": f"[ \"$*\" = '-nXP -j 4711 -o JobIDRaw,NodeList' ] && printf '{ARRAY}'",
    "acmctl": 'echo "$@"',
    "clush": 'exec /usr/bin/clush --worker exec "$@"',  # This runs each node's command on this machine.
}


def test_the_history_of_a_job_array_is_asked_of_each_tasks_nodes_by_that_tasks_id(tmp_path):
    require("/usr/bin/clush")
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = in_manual(r"(?s)^sacct .*?(?=^```)")
    environment = os.environ | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    done = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, text=True)
    asked = [(f"node{number}", 4712) for number in SCATTERED] + [("gpu1", 4713), ("gpu2", 4713), ("node00001", 4713)]
    assert done.stderr == ""
    assert sorted(done.stdout.splitlines()) == sorted(f"{node}: history --job {job} --since 2h" for node, job in asked)
