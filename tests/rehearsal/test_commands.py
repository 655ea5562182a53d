"""`torchtpu rehearse` and `torchtpu precompile`, on unmodified scripts."""

import json
import math
import shutil
import textwrap
from html.parser import HTMLParser

import pytest
import strict_plugin
import torch
from chipless import TARGETS
from helpers import run_command, run_python, run_torchtpu

from torchtpu import _C

HOSTILE = '<img src=x onerror="document.title=1">\\ @;|\x1b'

TRAIN = f"""
    import sys, torch
    device, width = sys.argv[1], int(sys.argv[2])
    with torch.device(device):
        model = torch.nn.Sequential()
        model.add_module({HOSTILE.replace(".", "")!r}, torch.nn.Linear(width, width))
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            try:
                with torch.autocast("tpu", torch.bfloat16):
                    model(torch.randn(256, width)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            except Exception:
                raise
"""

WHOLE_RUN = """
    import torch, transformers
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.randint(1, 32, (10, 6)).split(4)
    for epoch in range(2):
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = model.train()(batch.to("tpu"), labels=batch.to("tpu")).loss
            loss.backward()
            optimizer.step()
            if step == epoch:
                loss.item()
        with torch.no_grad():
            score = sum(model.eval()(batch.to("tpu")).logits.mean() for batch in batches).item()
    print(score, model.generate(batches[0][:1].to("tpu"), max_new_tokens=2, pad_token_id=0).tolist())
    print(torch.tpu.stats()["compiles"])
"""

SMALL_RUN = """
    import sys, torch
    weight = torch.nn.Parameter(torch.ones(5).to("tpu"))
    print((weight.sin() * 2).sum().item())
    if sys.argv[1:]:
        print(weight.exp().max().item())
    print(torch.tpu.stats()["compiles"])
"""


def write(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return folder / "train.py"


def run_script(script, *arguments, **variables):
    return run_python(f"import runpy, sys; sys.argv[1:] = {arguments!r}; runpy.run_path({str(script)!r})", **variables)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def assert_a_browser_shows_the_hostile_name_as_text(path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "this test needs Chromium"
    quiet = "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    shown = run_command([browser, "--headless", *quiet, f"--user-data-dir={path.parent}", "--dump-dom", path.as_uri()])
    page = Page(shown.stdout)
    assert {"svg", "rect", "table"} <= page.tags
    assert not {"img", "script", "link"} & page.tags
    assert HOSTILE.replace(".", "") in page.text
    return page


def test_an_endless_script_is_stopped_and_reported_as_a_table_as_json_and_as_a_page(tmp_path):
    """The script's name reaches the title, the advice and the remarks."""
    script = write(tmp_path, TRAIN.replace(".sum().backward()", ".double().sum().backward(); model[0].bias.cpu()"))
    script = script.rename(tmp_path / HOSTILE.replace(".", ""))
    files = "--json", tmp_path / "report.json", "--html", tmp_path / "report.html"
    done = run_torchtpu("rehearse", "--target", "CPU", "--price", "1.2", *files, script, "tpu", "2048")
    (report,) = json.loads(files[1].read_text())["reports"]
    assert (report["target"], report["fits"], report["step"]) == ("cpu", True, None)
    assert report["hbm"]["parameter_bytes"] == 4 * 2049 * 2048
    assert ("float64", f"{script}:11") in {(item["kind"], item["line"]) for item in report["advice"]}
    assert report["placeholder_reads"] == [f"{script}:11"]
    assert "\x1b" not in done.stdout

    page = assert_a_browser_shows_the_hostile_name_as_text(files[3])
    assert "CPU plugin memory (not HBM) on cpu" in page.text
    for shown in (done.stdout, page.text):
        assert all(words in shown for words in ("steps had become steady", "Peak CPU plugin memory", "no cost"))
        assert not any(words in shown for words in ("Peak HBM", "Step time", "Cost per"))


@pytest.mark.libtpu
def test_a_script_is_compared_on_two_tpus_and_the_cpu_plugin(tmp_path):
    files = "--json", tmp_path / "report.json", "--html", tmp_path / "report.html"
    targets = "--target", "cpu,v5e-1,v5p-8", "--price", "0,1.2,4.2"
    done = run_torchtpu("rehearse", *targets, *files, write(tmp_path, TRAIN), "tpu", "2048")
    cpu, small, large = json.loads(files[1].read_text())["reports"]
    assert [(report["chips"], report["fits"]) for report in (cpu, small, large)] == [(0, True), (1, True), (4, True)]
    assert large["step"]["estimated_seconds"] < small["step"]["estimated_seconds"]
    assert HOSTILE.replace(".", "") in {op["module"] for op in small["costliest_ops"]}
    assert all(row in done.stdout for row in ("Cost per million samples", "Peak HBM a chip", "Peak CPU plugin memory"))
    assert "steps had become steady" in done.stdout
    assert "\x1b" not in done.stdout
    assert_a_browser_shows_the_hostile_name_as_text(files[3])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("device", "status", "words"), [("tpu", 1, "NO"), ("cpu", 2, "left on the CPU"), ("cuda", 2, "calls CUDA at")]
)
def test_a_script_that_will_not_do_is_told_so_without_a_stack_trace(tmp_path, target, device, status, words):
    # With Adam's state a weight takes 12 bytes.
    too_wide = math.isqrt(torch.tpu.mem_get_info()[1] // 8) if target == "cpu" else 40960
    width = too_wide if device == "tpu" else 8
    done = run_torchtpu("rehearse", "--target", target, write(tmp_path, TRAIN), device, str(width), check=False)
    assert (done.returncode, words in done.stdout, "Traceback" in done.stderr) == (status, True, False)


@pytest.mark.long
def test_a_run_with_its_bundle_compiles_nothing(tmp_path):
    script = write(tmp_path, WHOLE_RUN)
    said = run_torchtpu("precompile", "--target", "cpu", "-o", tmp_path / "bundle", script).stdout
    assert "needs --run" in said
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "bundle").iterdir()}
    bundled, plain = run_script(script, TORCH_TPU_BUNDLE=tmp_path / "bundle"), run_script(script)
    assert bundled.stdout.splitlines() == [plain.stdout.splitlines()[0], "0"]
    assert "bundle" not in bundled.stderr
    assert files == {path: path.stat().st_mtime_ns for path in (tmp_path / "bundle").iterdir()}


@pytest.mark.libtpu
def test_a_bundle_for_a_tpu_has_the_keys_that_a_live_run_asks_for(tmp_path):
    """The strict plugin passes for a v5e and takes libtpu's fingerprint. It finds each entry, and cannot load it."""
    script = write(tmp_path, SMALL_RUN)
    run_torchtpu("precompile", "--target", "v5e-1", "-o", tmp_path / "bundle", script, "more")
    live = f"""
        import runpy, sys, torch, strict_plugin
        from torchtpu._cache import disk
        from torchtpu._targets import platforms
        fingerprint = disk._fingerprint(platforms.libtpu())
        disk._fingerprint = lambda _: fingerprint
        sys.argv.append("more")
        runpy.run_path({str(script)!r})
    """
    variables = {
        "STRICT_PLUGIN_KIND": "TPU v5 lite",
        "STRICT_PLUGIN_LOADS_NOTHING": 1,
        "TORCH_TPU_DUMP_DIR": tmp_path / "live",
    }
    done = run_python(live, TORCH_TPU_PLATFORM=strict_plugin.path(), TORCH_TPU_BUNDLE=tmp_path / "bundle", **variables)
    asked = sorted(_C.program_name(path.read_text()) for path in (tmp_path / "live").iterdir())
    assert asked == json.loads((tmp_path / "bundle/bundle.json").read_text())["programs"]
    assert (done.stderr.count("cannot be loaded"), done.stderr.count("lacks"), len(asked)) == (2, 0, 2)


def test_a_miss_a_damaged_entry_and_a_mismatch_each_say_why_and_a_bundle_can_be_rebuilt(tmp_path):
    script, bundle = write(tmp_path, SMALL_RUN), tmp_path / "bundle"
    run_torchtpu("precompile", "--target", "cpu", "-o", bundle, script)
    (entry,) = bundle.glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-9])
    done = run_script(script, "more", TORCH_TPU_BUNDLE=bundle)
    assert done.stdout.split()[-1] == "2"
    assert "is damaged" in done.stderr
    assert f"at {script}:6" in done.stderr.partition("the bundle lacks a program")[2]

    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["compiler"]["plugin build"] = "older"
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/bundle.json").write_text('{"format": 2}')
    refusals = run_script(script, TORCH_TPU_BUNDLE=f"{bundle}:{tmp_path / 'newer'}:{tmp_path / 'none'}").stderr
    assert all(reason in refusals for reason in ("its plugin build is 'older'", "it has format 2", "cannot be read"))

    run_torchtpu("precompile", "--target", "cpu", "-o", tmp_path / "rebuilt", "--rebuild", bundle)
    assert run_script(script, TORCH_TPU_BUNDLE=tmp_path / "rebuilt").stdout.split()[-1] == "0"


@pytest.mark.long
def test_strict_mode_loads_kernels_from_a_library(tmp_path):
    run_torchtpu("precompile", "--target", "cpu", "--kernels", "-o", tmp_path)
    script = """
        import torch
        layer = torch.nn.Linear(768, 3072, device="tpu")
        print(torch.tpu.stats()["compiles"], torch.tpu.stats()["loads"], layer.bias.cos().max().item() > 0.99)
    """
    done = run_python(script, TORCH_TPU_BUNDLE=tmp_path, TORCH_TPU_DEFER_AND_FUSE=0)
    assert (done.stdout, done.stderr) == ("0 2 True\n", "")
