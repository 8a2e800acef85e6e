import json

import pytest

import mirrored
from mirrored import MirroredStrategy, config
from mirrored.commands import doctor, main
from mirrored.commands.doctor import copies, installation, training
from mirrored.devices import links, measured, state
from tests.cluster import scripts
from tests.cluster.jobs import launch


@pytest.fixture
def only_copies(monkeypatch):
    monkeypatch.setattr(copies, "_SIZES", (4096, 4 << 20))
    monkeypatch.setattr(doctor, "_checks_of_a_card", lambda gpu: [])
    monkeypatch.setattr(doctor, "_checks_of_replicas", lambda devices: [])


def results(capsys):
    main(["doctor", "--json"])
    return {check["title"]: check for check in json.loads(capsys.readouterr().out)["checks"]}


def failures(capsys):
    return {title: check["found"] for title, check in results(capsys).items() if check["status"] == "failed"}


def test_it_finds_all_well(backend, capsys, monkeypatch, request):
    if request.config.getoption("contexts") > 1:  # NCCL refuses two ranks on one card
        monkeypatch.setattr(doctor, "_has_nccl", lambda: False)
    if backend == "cpu":
        monkeypatch.setenv("MIRRORED_DEVICES", "cpu")
    status, out = main(["doctor"]), capsys.readouterr().out
    assert status == 0, out
    assert "alone: the weights agree" in out


def test_every_check_passes_on_sound_cards_and_goes_into_the_report(with_nccl, tmp_path, monkeypatch, capsys):
    library = with_nccl(2)
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("PASSWORD", "not for a bug report")
    assert main(["doctor", "--json", str(tmp_path / "report.json")]) == 0, capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    assert [check["status"] for check in report["checks"]] == ["passed"] * 22
    assert library.calls
    assert (report["gpus"][1]["capability"], report["links"][0][1]) == ([9, 0], "host bridge")
    assert report["environment"]["NCCL_DEBUG"] == "INFO"
    assert "PASSWORD" not in report["environment"]
    assert "Libraries: cuBLAS 13.6.1 and cuDNN 9.19.0" in capsys.readouterr().out


def test_a_link_that_loses_only_large_gradients_is_found(machine):
    record = machine(2, computes=True)
    mirrored.enable_peer_access()
    record.corrupting, record.corrupting_from = {(0, 1), (1, 0)}, 1 << 18
    with pytest.raises(RuntimeError, match=r"drifted apart|differ by"):
        training.agreement(training.wide, MirroredStrategy(), mirrored.device(0))


@pytest.mark.parametrize(
    ("op", "build"), [("conv_filter_grad", training.convolutional), ("attention_grad", training.attentive)]
)
def test_a_library_kernel_that_computes_nothing_is_found(machine, op, build):
    record = machine(1, capability=(10, 0), computes=True)  # where cuDNN has attention's gradient
    launch_kernel = record.cudnn._launch
    record.cudnn._launch = lambda instruction, *rest: instruction.op == op or launch_kernel(instruction, *rest)
    with pytest.raises((RuntimeError, ValueError), match=r"differ by|NaN"):
        training.agreement(build, mirrored.device(0), mirrored.device("cpu"), "mixed_float16")


@pytest.mark.usefixtures("only_copies")
def test_it_finds_bad_links_clashing_packages_and_a_bad_release(machine, capsys, monkeypatch):
    record = machine(3, capability=(8, 6))
    record.corrupting.add((1, 0))
    record.cudnn.release = 92301
    monkeypatch.setattr(installation, "_versions", lambda: {"cupy-cuda12x": "14", "cupy-cuda13x": "14"})
    found = failures(capsys)
    assert list(found) == ["Installation", "Libraries", "Peer copies between gpu:0 and gpu:1"]
    assert found["Installation"].startswith("cupy-cuda12x and cupy-cuda13x")
    assert found["Libraries"].startswith("cuDNN 9.23.1 has convolutions")


@pytest.mark.usefixtures("only_copies")
def test_it_finds_a_link_that_spoils_only_large_copies(machine, capsys):
    record = machine(2)
    record.corrupting, record.corrupting_from = {(1, 0)}, 3 << 20
    (found,) = failures(capsys).values()
    assert "4,194,304 bytes from gpu:1 reached gpu:0 changed" in found


@pytest.mark.usefixtures("only_copies")
def test_it_stops_at_a_copy_that_never_ends(machine, capsys, monkeypatch):
    machine(3).hanging.add((0, 1))
    monkeypatch.setattr("mirrored.backends.cuda.probe._PATIENCE_SECONDS", 0.01)
    last = list(results(capsys).values())[-1]
    assert (last["title"], last["status"]) == ("Peer copies between gpu:0 and gpu:1", "failed")


def test_the_file_names_a_check_that_never_returns(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("MIRRORED_DEVICES", "cpu")
    monkeypatch.setattr(training, "agreement", interrupt)
    assert main(["doctor", "--json", str(tmp_path / "report.json")]) == 130
    assert json.loads((tmp_path / "report.json").read_text())["checks"][-1]["status"] == "running"


def test_bad_input_gets_a_line_of_error(tmp_path, capsys, monkeypatch):
    assert main(["doctor", "--json", str(tmp_path / "missing" / "report.json")]) == 1
    assert "report.json" in capsys.readouterr().err
    monkeypatch.setenv("MIRRORED_DEVICES", "99")
    assert "MIRRORED_DEVICES" in failures(capsys)["Choosing the devices"]


@pytest.mark.usefixtures("only_copies")
def test_planning_uses_the_speeds_that_it_measured(machine, capsys):
    def speeds():
        state.current.parts.pop(measured._recalled, None)  # as in a new process
        found = [links.usable(MirroredStrategy(all_reduce=each)._placement) for each in ("auto", "host")]
        return [links.link_model(topology, 0, 1).bytes_a_second for topology in found]

    record = machine(2)
    config.set_autotune(True)
    nominal = speeds()
    record.speeds = {(0, 1): 4e6, (1, 0): 2e6, (0, None): 3e6, (None, 1): 1.5e6}
    results(capsys)
    assert (timed := speeds()) == pytest.approx([2e6, 1e6], rel=0.01)
    record.speeds[1, 0] = 2.2e6
    results(capsys)
    assert speeds() == timed
    record.speeds[1, 0] = 3e6
    results(capsys)
    assert speeds() == pytest.approx([3e6, 1e6], rel=0.01)
    config.set_autotune(False)
    assert speeds() == nominal


def test_under_a_launcher_the_chief_reports_for_all(tmp_path):
    job = launch(2, scripts.command_line, "doctor", "--json", "report.json", folder=tmp_path)
    assert (job.status, job.results, job.output.count("All is well")) == (0, [0, 0], 1)
    titles = [check["title"] for check in json.loads((tmp_path / "report.json").read_text())["checks"]]
    for check in "Training", "Worker 1: Large gradients", "Sharded weights":
        assert f"{check} on 2 workers, through MPI" in titles


@pytest.mark.gpu
@pytest.mark.parametrize("by_host", [False, True])
def test_the_copies_that_it_tries_work_between_slices(by_host):
    from mirrored.backends.cuda.probe import TrialCopy

    trial = TrialCopy(*mirrored.device("gpu").split(2), 1 << 20, by_host)
    assert trial.is_faithful()
    assert trial.seconds() > 0
