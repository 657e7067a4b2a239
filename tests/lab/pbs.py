"""A stand-in for OpenPBS, for which no server can be installed. Its jobs really run, on the lab's hosts.

Options, output and errors follow OpenPBS's manual pages for qsub, qstat, qselect, qdel, pbsdsh and pbsnodes, the
folding of long values follows qstat.c, and the exit statuses job.h. The variables, TMPDIR and umask of a script and of
a task follow qsub.c and start_exec.c, and dependencies follow `depend_on_term` in req_register.c. It has `-F json` only
to fail a client that uses it.
"""

import contextlib
import getopt
import json
import os
import re
import shlex
import shutil
import signal
import socket
import socketserver
import subprocess
import threading
import time
from pathlib import Path

from lab import LAB
from lab.batch import Site
from lab.hosts import HOME, UID, USER

_COMMAND = """#!/usr/bin/python3 -IS
import json, os, socket, sys
link = socket.socket(socket.AF_UNIX)
if link.connect_ex({address!r}):
    sys.exit("Connection refused\\n%s: cannot connect to server pbs (errno=15010)" % os.path.basename(sys.argv[0]))
link.sendall(json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode() + b"\\n")
status, output, errors = json.load(link.makefile())
sys.stdout.write(output)
sys.stderr.write(errors)
sys.exit(status)
"""
_RESOURCES = {"select", "place", "walltime", "filesystems"}
_IN_CHUNKS = {"ncpus", "mem", "ngpus", "mpiprocs", "ompthreads", "system"}
_QUEUES = {"workq": 86400, "debug": 3600}
_KILL_DELAY = 10


class Refusal(Exception):
    pass


class Job:
    def __init__(self, number, options, resources, folder, script, index):
        """`index` makes it a subjob of an array."""
        self.id = f"{number}{'' if index is None else [index]}.pbs.lab.example.org"
        self.variables = {} if index is None else {"PBS_ARRAY_INDEX": str(index)}
        self.log = options.get("-o", "STDIN.o").replace("^array_index^", str(index))
        self.variables |= {} if index is None else {"PBS_ARRAY_ID": f"{number}[].pbs.lab.example.org"}
        self.runs, self.fails_to_start, self.is_aborted = 0, False, False
        self.options, self.resources, self.folder, self.script = options, resources, folder, script
        self.state, self.comment, self.exit_status = "H" if "-h" in options else "Q", "", None
        self.depends = [one.split(":") for one in options.get("-W", "").partition("depend=")[2].split(",") if one]
        self.state = "H" if self.depends else self.state
        self.hosts, self.tasks, self.started, self.verdict = [], [], None, None
        count, *rest = resources.get("select", "1").split(":")
        self.count, self.chunk = int(count), dict(part.split("=") for part in rest)
        clock = resources.get("walltime", "24:00:00").split(":")
        self.seconds = sum(int(part) * 60**power for power, part in enumerate(reversed(clock)))


class Pbs(Site):
    def __init__(self, nodes=2, before_boot=lambda site: None):
        super().__init__(nodes)
        before_boot(self)
        self.jobs, self.calls = [], []
        self.history = True
        """`job_history_enable`"""
        self.scheduling = True
        self._lock = threading.RLock()
        for host in (self.login, *self.nodes):
            host.boot()
        self.login.run(f"install -D -o {UID} -m 600 {LAB}/user_key .ssh/id_ed25519", user="root")
        self.login.run("printf 'IdentityFile ~/.ssh/id_ed25519\\nIdentitiesOnly yes\\n' > .ssh/config", user="root")
        self._address = str(self.folder / "server")
        self._install_commands()
        pbs = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                (program, *arguments), folder, env = json.loads(self.rfile.readline())
                pbs.calls.append(name := Path(program).name)
                try:
                    answer = getattr(pbs, f"_{name}")(arguments, folder, env)
                except Refusal as refusal:
                    answer = refusal.args[0], "", f"{name}: {refusal.args[1]}\n"
                with contextlib.suppress(OSError):
                    self.wfile.write(json.dumps(answer).encode())

        self._server = socketserver.ThreadingUnixStreamServer(self._address, Handler)
        self._server.daemon_threads = True
        os.chmod(self._address, 0o666)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def schedule(self):
        with self._lock:
            self.scheduling = True
            for job in self.jobs:
                self._review_dependencies(job)
                if job.state == "Q" and job.count <= len(self.nodes):
                    job.state, job.hosts, job.started, job.verdict = "R", self.nodes[: job.count], time.time(), None
                    threading.Thread(target=self._execute, args=(job,), daemon=True).start()

    def end(self, job, exit_status=None, *, rerun=False):
        """As the server ends a job: SIGTERM to its processes, and SIGKILL after the queue's `kill_delay`."""
        with self._lock:
            if job.state in "QH":
                job.state, job.comment = "F", "Not Running: and terminated"
            elif job.state == "R" and job.verdict is None:
                job.verdict = "rerun" if rerun and job.options.get("-r") != "n" else exit_status or "terminated"
                self._signal(job, signal.SIGTERM)
                threading.Thread(target=self._kill_later, args=(job, list(job.tasks)), daemon=True).start()

    def queue(self):
        return [job for job in self.jobs if job.state != "F"]

    def empty(self):
        for job in self.jobs:
            self.end(job)
        self.history = self.scheduling = True
        self._install_commands()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        super().stop()

    def _review_dependencies(self, job):
        """A job that `afterok` waits for in vain is deleted, and takes the whole chain behind it along."""
        if job.state != "H" or not job.depends:
            return
        needs = [(kind, other) for kind, name in job.depends for other in self._named(name)]
        if any(
            one.state == "F" and (one.is_aborted or (kind == "afterok" and one.exit_status != 0)) for kind, one in needs
        ):
            job.state, job.comment, job.is_aborted = "F", "Job deleted as result of dependency", True
        elif all(other.state == "F" for _, other in needs):
            job.state = "Q"

    def _named(self, name):
        return [job for job in self.jobs if name in (job.id, job.variables.get("PBS_ARRAY_ID"))]

    def _install_commands(self):
        for name in ("qsub", "qstat", "qselect", "qdel", "pbsdsh", "pbsnodes"):
            self.install(name, _COMMAND.format(address=self._address))

    def _outside(self, path):
        return Path(str(path).replace(HOME, str(self.home), 1))

    def _qsub(self, arguments, folder, env):
        letters = "a:A:c:C:e:fhIj:J:k:l:m:M:N:o:p:P:q:r:R:S:u:v:VW:z"
        given, (name,) = getopt.getopt(arguments, letters)
        script, pairs = self._outside(os.path.join(folder, name)).read_text(), []
        for line in script.split("\n"):
            if line.startswith("#PBS"):
                try:
                    found, rest = getopt.getopt(shlex.split(line[4:], comments=True), letters)
                except getopt.GetoptError:
                    rest = True
                if rest:
                    raise Refusal(1, f"directive error: {line[5:]}")
                pairs += found
            elif line.strip() and not line.startswith("#"):
                break
        options = dict(pairs + given)
        resources = dict(item.split("=", 1) for key, value in pairs + given if key == "-l" for item in value.split(","))
        chunk = {part.partition("=")[0] for part in resources.get("select", "1").split(":")[1:]}
        if unknown := (resources.keys() - _RESOURCES) | (chunk - _IN_CHUNKS):
            raise Refusal(187, f"Unknown resource: {unknown.pop()}")
        if not re.fullmatch(r"[\w.+-]{1,236}", options.setdefault("-N", name)):
            raise Refusal(1, "illegal -N value")
        if options.setdefault("-q", "workq") not in _QUEUES:
            raise Refusal(170, "Unknown queue")
        first, _, last = options.get("-J", "").partition("-")
        if "-J" in options and not (first.isdigit() and last.isdigit() and int(first) < int(last)):
            raise Refusal(1, "illegal -J value")
        if "-J" in options and options.get("-r") == "n":
            raise Refusal(1, "cannot submit non-rerunable Array Job")
        with self._lock:
            number = len(self.jobs) + 1
            for index in range(int(first), int(last) + 1) if last else [None]:
                job = Job(number, options, resources, folder, script, index)
                if "walltime" in resources and job.seconds > _QUEUES[options["-q"]]:
                    raise Refusal(188, "Job violates queue and/or server resource limits")
                job.variables |= _from_qsub(options, folder, env, self.login.name)
                job.comment = "Not Running: Insufficient amount of resource: ncpus (R: 2 A: 0 T: 16)"
                self.jobs.append(job)
            if self.scheduling:
                self.schedule()
        return 0, re.sub(r"\[\d+\]", "[]", job.id) + "\n", ""

    def _qstat(self, arguments, folder, env):
        if arguments == ["--version"]:
            return 0, "pbs_version = 23.06.06\n", ""
        options, names = getopt.getopt(arguments, "xftQF:")
        options = dict(options)
        if "-Q" in options:
            return 0, "Queue Max Tot\n----- --- ---\n" + "".join(f"{name} 0 0\n" for name in _QUEUES), ""
        if "-F" in options:
            return 0, '{"Jobs":{"1.pbs":{"Variable_List":{"CODE":005}}}}\n', ""
        self._check_history(options)
        status, output, errors = 0, "", ""
        for name in names or [job.id for job in self.queue()]:
            job = self._find(name)
            if job is None:
                status, errors = 153, errors + f"qstat: Unknown Job Id {name}\n"
            elif job.state == "F" and "-x" not in options:
                finished = "Job has finished, use -x or -H to obtain historical job information"
                status, errors = 35, errors + f"qstat: {job.id} {finished}\n"
            else:
                folded = (_fold(key, str(value)) for key, value in _attributes(job, self.login.name).items())
                output += f"Job Id: {job.id}\n{''.join(folded)}\n"
        return status, output, errors

    def _pbsnodes(self, arguments, folder, env):
        text = ""
        for host in self.nodes:
            chunks = [job.chunk for job in self.jobs if job.state == "R" and host in job.hosts]
            lines = {"Mom": host.name, "ntype": "PBS", "state": "free", "resources_available.mem": f"{2**26}kb"}
            lines |= {"resources_available.ncpus": 16, "resources_assigned.mem": "0kb"}
            lines["resources_assigned.ncpus"] = sum(int(chunk.get("ncpus", 1)) for chunk in chunks)
            text += f"{host.name}\n" + "".join(f"     {name} = {value}\n" for name, value in lines.items()) + "\n"
        return 0, text, ""

    def _qselect(self, arguments, folder, env):
        options = dict(getopt.getopt(arguments, "xu:")[0])
        self._check_history(options)
        return 0, "".join(f"{job.id}\n" for job in self.jobs if "-x" in options or job.state != "F"), ""

    def _qdel(self, arguments, folder, env):
        job = self._find(arguments[0])
        if job is None:
            raise Refusal(153, f"Unknown Job Id {arguments[0]}")
        if job.state == "F":
            raise Refusal(35, f"Job has finished {job.id}")
        self.end(job)
        if self.scheduling:
            self.schedule()
        return 0, "", ""

    def _pbsdsh(self, arguments, folder, env):
        """A task gets PBS's variables, and none that the script has set."""
        options, command = getopt.getopt(arguments, "n:")
        job = self._find(env["PBS_JOBID"])
        status = self._spawn(job, self._node_lines(job)[int(dict(options)["-n"])], command).wait()
        return 0, f"pbsdsh: task 0x00000002 exit status {status}\n" if status else "", ""

    def _check_history(self, options):
        if "-x" in options and not self.history:
            raise Refusal(1, "PBS is not configured to maintain job history")

    def _find(self, name):
        found = (job for job in self.jobs if job.id.partition(".")[0] == name.partition(".")[0])
        return next((job for job in found if self.history or job.state != "F"), None)

    def _node_lines(self, job):
        return [host for host in job.hosts for _ in range(int(job.chunk.get("mpiprocs", 1)))]

    def _spawn(self, job, host, command, **variables):
        cpus, scratch = job.chunk.get("ncpus", "1"), f"/tmp/pbs.{job.id}"
        own = {
            "HOME": HOME,
            "PBS_JOBNAME": job.options["-N"],
            "PBS_JOBID": job.id,
            "PBS_QUEUE": job.options["-q"],
            "PBS_JOBCOOKIE": f"{id(job):032X}",
            "PBS_NODENUM": str(job.hosts.index(host)),
            "PBS_TASKNUM": f"{len(job.tasks) + 1:08X}",
            "PBS_MOMPORT": "15003",
            "OMP_NUM_THREADS": job.chunk.get("ompthreads", cpus),
            "NCPUS": job.chunk.get("ompthreads", cpus),
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "ENVIRONMENT": "BATCH",
            "TMPDIR": scratch,
            "PBS_JOBDIR": HOME,
        }
        own |= {"PBS_ACCOUNT": job.options["-A"]} if "-A" in job.options else {}
        enter = ["nsenter", "--target", str(host.pid), "--all", "--setuid", str(UID), "--setgid", str(UID)]
        with open(self.folder / f"{job.id}.OU", "a") as spool:
            task = subprocess.Popen(
                [*enter, "setsid", "sh", "-c", 'cd; umask 077; mkdir -p "$TMPDIR"; exec "$@"', "sh", *command],
                env={"PATH": "/usr/bin:/bin"} | job.variables | own | variables,
                stdin=subprocess.DEVNULL,
                stdout=spool,
                stderr=spool,
            )
        job.tasks.append(task)
        return task

    def _execute(self, job):
        script, nodes = (job.hosts[0].folder / "tmp" / f"{job.id}.{ending}" for ending in ("SC", "nodes"))
        script.write_text(job.script)
        script.chmod(0o755)
        nodes.write_text("".join(f"{host.name}\n" for host in self._node_lines(job)))
        job.comment = f"Job run at {time.strftime('%a %b %d at %H:%M')} on ({job.hosts[0].name}:ncpus=1)"
        job.runs += 1
        if job.fails_to_start:  # JOB_EXEC_FAIL1
            job.exit_status, job.comment, job.state = -1, f"{job.comment} and failed", "F"
            return
        only_for_script = {"USER": USER, "LOGNAME": USER, "SHELL": "/bin/bash", "PBS_NODEFILE": f"/tmp/{nodes.name}"}
        top = self._spawn(job, job.hosts[0], [f"/tmp/{script.name}"], **only_for_script)
        spool = self.folder / f"{job.id}.OU"
        while top.poll() is None:
            if time.time() - job.started > job.seconds:
                self.end(job, -29)
            time.sleep(0.02)
        job.state = "E"
        self._signal(job, signal.SIGKILL)
        for host in job.hosts:
            shutil.rmtree(host.folder / "tmp" / f"pbs.{job.id}", ignore_errors=True)
        if job.verdict == -29:
            with open(spool, "a") as log:
                log.write(f"=>> PBS: job killed: walltime {job.seconds + 1} exceeded limit {job.seconds}\n")
        with contextlib.suppress(OSError):
            log = self._outside(os.path.join(job.folder, job.log))
            log.write_bytes(spool.read_bytes())
            os.chown(log, UID, UID)
        if job.verdict == "rerun":
            job.state, job.comment, job.tasks = "Q", "Job requeued", []
            if self.scheduling:
                self.schedule()
            return
        code = top.returncode if top.returncode >= 0 else 256 - top.returncode
        job.exit_status = job.verdict if isinstance(job.verdict, int) else code
        job.comment += " and " + ("terminated" if job.verdict == "terminated" else "failed" if code else "finished")
        job.state = "F"
        if self.scheduling:
            self.schedule()

    def _kill_later(self, job, tasks):
        time.sleep(_KILL_DELAY)
        if tasks and tasks[0].poll() is None:
            self._signal(job, signal.SIGKILL)

    def _signal(self, job, number):
        """Every process in the sessions of the job's tasks."""
        for task in job.tasks:
            with contextlib.suppress(OSError):
                if task.poll() is None and (leader := Path(f"/proc/{task.pid}/task/{task.pid}/children").read_text()):
                    subprocess.run(["pkill", f"-{number}", "--session", leader.strip()], check=False)


def _from_qsub(options, folder, env, login):
    """The job's `Variable_List`, which its tasks get too."""
    found = dict(env) if "-V" in options else {}
    for item in filter(None, options.get("-v", "").split(",")):
        name, equals, value = item.partition("=")
        found[name] = value if equals else env.get(name, "")
    copied = ("HOME", "LANG", "LOGNAME", "PATH", "MAIL", "SHELL", "TZ")
    found |= {f"PBS_O_{name}": env[name] for name in copied if name in env}
    return found | {"PBS_O_WORKDIR": folder, "PBS_O_SYSTEM": "Linux", "PBS_O_QUEUE": options["-q"], "PBS_O_HOST": login}


def _attributes(job, login):
    found = {
        "Job_Name": job.options["-N"],
        "Job_Owner": f"{USER}@{login}",
        "resources_used.walltime": job.started and time.strftime("%H:%M:%S", time.gmtime(time.time() - job.started)),
        "job_state": job.state,
        "stime": job.started and time.ctime(job.started),
        "queue": job.options["-q"],
        "Account_Name": job.options.get("-A"),
        "exec_host": "+".join(f"{host.name}/0" for host in job.hosts),
        "Output_Path": f"{login}:{os.path.join(job.folder, job.options.get('-o', 'STDIN.o'))}",
        **{f"Resource_List.{name}": value for name, value in job.resources.items()},
        "Resource_List.ncpus": job.count * int(job.chunk.get("ncpus", 1)),
        "Resource_List.mem": re.sub(r"\d+", lambda size: str(job.count * int(size[0])), job.chunk.get("mem", "")),
        "Variable_List": f"PBS_O_HOME={HOME},CODE=005,PBS_O_WORKDIR={job.folder},PBS_O_HOST={socket.gethostname()}",
        "run_count": job.runs,
        "comment": job.comment,
        "estimated.start_time": job.state == "Q" and "Fri Jan  1 10:00:00 2100",
        "Exit_status": None if job.exit_status is None else str(job.exit_status),
    }
    return {name: value for name, value in found.items() if value}


def _fold(name, value):
    """A part between commas that does not fit starts a new line, and is cut wherever it reaches the margin."""
    text = f"    {name} = "
    column = len(text)
    for index, part in enumerate(value.split(",")):
        text += "," * bool(index)
        fits = column + len(part) < 78
        if index and not fits:
            text, column = text + "\n\t", 9
        for letter in part:
            text, column = text + letter, column + 1
            if not fits and column > 78:
                text, column = text + "\n\t", 8
    return text + "\n"
