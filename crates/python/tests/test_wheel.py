"""Tests the installed wheel. `.ci/wheel` runs this in a fresh virtual environment."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import quantmill
from quantmill._loading import nvrtc_roots

ROOT = Path(__file__).resolve().parents[3]
MODELS, IMAGES = ROOT / "crates/quantmill/tests/fixtures", ROOT / "crates/cli/tests/fixtures"
COMMAND = str(Path(sys.executable).with_name("quantmill"))
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU: quantmill.LoadOptions = {"device": "cpu", "threads": 1, "exact": True}
GREEDY: quantmill.Options = {"temperature": 0, "max_tokens": 12}


def command(*args: object) -> Any:
    """The last object that the command prints."""
    line = [COMMAND, *map(str, args), "--json", "--device=cpu", "--precision=exact"]
    output = subprocess.check_output(line, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


class Language(unittest.TestCase):
    model = quantmill.Model(MODELS / "llama", **CPU)

    def test_every_way_to_chat_gives_the_answer_of_the_command(self) -> None:
        expected = command("run", MODELS / "llama", "-p", "Why", "--temp=0", "-n12")["ids"]
        answer = self.model.chat("Why", **GREEDY)
        self.assertEqual((answer.ids, answer.finish), (expected, "length"))
        parts = [{"role": "user", "content": [{"type": "text", "text": "Why"}]}]
        self.assertEqual("".join(self.model.stream(parts, **GREEDY)), answer.text)

        chats = ["Why", *map(str, range(11))]
        batch = [each.ids for each in self.model.batch(chats, **GREEDY)]
        with ThreadPoolExecutor(8) as pool:
            threads = list(pool.map(lambda chat: self.model.chat(chat, **GREEDY).ids, chats))
        self.assertEqual((batch[0], batch), (expected, threads))

    def test_tokens_logprobs_and_schemas(self) -> None:
        ids = self.model.tokenize("é fox")
        self.assertEqual(self.model.detokenize(ids), "é fox")
        answer = self.model.complete(ids, logprobs=2, temperature=0, max_tokens=12)
        self.assertEqual(answer.ids, self.model.complete("é fox", **GREEDY).ids)
        sampled = [top[token] for top, token in zip(answer.top_logprobs, answer.ids, strict=True)]
        self.assertEqual(sampled, answer.logprobs)
        self.assertEqual(json.loads(self.model.chat("A", schema={"const": [12]}).text), [12])

    def test_a_call_goes_back_into_the_chat(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(MODELS / "llama", folder, dirs_exist_ok=True)
            template = (
                "{# </tool_call> #}{{ tools | length }}{% for m in messages %}{{ m.content }}"
            )
            template += "{% for c in m.tool_calls %}{{ c.function.arguments.n }}{% endfor %}"
            Path(folder, "chat_template.jinja").write_text(template + "{% endfor %}")
            model = quantmill.Model(folder, **CPU)
            schema = {"properties": {"n": {"const": 77}}, "required": ["n"], "type": "object"}
            function = {"name": "f", "parameters": schema | {"additionalProperties": False}}
            tools = [{"type": "function", "function": function}]
            answer = model.chat("Q", tools=tools, tool_choice="f", temperature=0)
            (call,) = answer.tool_calls
            self.assertEqual((call.name, json.loads(call.arguments)), ("f", {"n": 77}))
            result = {"role": "tool", "tool_call_id": call.id, "content": "T"}
            again = model.chat([{"role": "user", "content": "Q"}, answer.message, result], **GREEDY)
            self.assertEqual(again.prompt_tokens, answer.prompt_tokens + len("77T"))

    def test_a_picture_is_a_path_or_bytes(self) -> None:
        name, path = MODELS / "vision/smolvlm", MODELS / "vision/wide.png"
        expected = command("run", name, "-p", "Why", "--temp=0", "-n12", "--image", path)["ids"]
        model = quantmill.Model(name, pictures=True, **CPU)
        for picture in [path, str(path), path.read_bytes()]:
            chat = [{"role": "user", "content": "Why", "images": [picture]}]
            self.assertEqual(model.chat(chat, **GREEDY).ids, expected)

    def test_bad_input_names_its_cause(self) -> None:
        cases: list[tuple[Any, Any, type[Exception], str]] = [
            ("A", {"temprature": 0}, TypeError, "`temprature`: there is no such option"),
            ("A", {"top_k": "many"}, TypeError, "`top_k`"),
            ("A", {"regex": "a", "choice": ["b"]}, ValueError, "only one constraint"),
            ("A", {"adapter": "sql"}, quantmill.Error, "no adapter `sql`"),
            ("A " * 5000, {}, quantmill.Error, "the context holds"),
            (["A", "B"], {}, TypeError, "each have a `role`"),
            ([{"role": "robot"}], {}, ValueError, "`robot`"),
        ]
        for chat, options, kind, cause in cases:
            with self.subTest(cause), self.assertRaisesRegex(kind, cause):
                self.model.chat(chat, **options)
        with self.assertRaisesRegex(quantmill.Error, "absent does not exist"):
            quantmill.Model("absent", **CPU)


class Arrays(unittest.TestCase):
    def test_embeddings_and_scores_are_those_of_sentence_transformers(self) -> None:
        for name in ["bert", "bert-reranker"]:
            encoder = quantmill.Encoder(MODELS / "encoders" / name, **CPU)
            known = json.loads((MODELS / "encoders" / name / "expected.json").read_text())
            if name == "bert":
                found, expected = encoder.embed(known["texts"], truncate=True), known["embeddings"]
                self.assertEqual(encoder.embed([]).shape, (0, 32))
                self.assertEqual(encoder.embed("A", dimensions=5).shape, (5,))
            else:
                found = encoder.rerank(known["query"], known["texts"], truncate=True)
                expected = known["scores"]
            self.assertEqual(found.dtype, np.float32)
            np.testing.assert_allclose(found, expected, atol=2e-5)

    @unittest.skipUnless(hasattr(os, "fork"), "this system cannot fork")
    def test_a_forked_child_can_load_a_model_but_not_use_its_parents(self) -> None:
        path = MODELS / "encoders" / "bert"
        inherited = quantmill.Encoder(path, **CPU)
        expected = inherited.embed(["A", "B"])

        models = [quantmill.Model(MODELS / "llama", device="cpu", threads=2)]

        def in_child() -> None:
            # This also drops the parent's.
            models[0] = quantmill.Model(MODELS / "llama", device="cpu", threads=2)
            self.assertEqual(len(models[0].chat("Why", **GREEDY).ids), 12)
            own = quantmill.Encoder(path, **CPU)
            np.testing.assert_array_equal(own.embed(["A", "B"]), expected)
            with self.assertRaisesRegex(quantmill.Error, "does not survive a fork"):
                inherited.embed("A")

        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(60)
        self.assertEqual(child.exitcode, 0)

    def test_a_drawing_is_that_of_the_command_and_can_be_edited(self) -> None:
        painter = quantmill.Painter(IMAGES / "klein", **CPU)
        pixels = painter.draw("A fox", size=(80, 64), seed=7)
        self.assertEqual((pixels.shape, pixels.dtype), ((64, 80, 3), np.uint8))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "fox.png")
            command("draw", IMAGES / "klein", "-p", "A fox", "--size=80x64", "-s7", "-o", file)
            edits = [painter.draw("A hat", references=[it], seed=1) for it in (pixels, file)]
        np.testing.assert_array_equal(edits[0], edits[1])
        with self.assertRaisesRegex(ValueError, "not float64"):
            painter.draw("A", image=pixels / 255)


class Process(unittest.TestCase):
    def test_another_thread_runs_during_a_call_and_ctrl_c_ends_it(self) -> None:
        """Each call would take minutes, and only a thread with the GIL can send the signal."""
        model = quantmill.Model(REAL_MODEL, **CPU, parallel=1)
        painter = quantmill.Painter(IMAGES / "klein", **CPU)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, previous)
        for call in [
            lambda: model.batch(["Go on."] * 20, min_tokens=4000),
            lambda: painter.draw("A", size=(256, 256), steps=1000),
        ]:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            self.assertRaises(KeyboardInterrupt, call)
        self.assertEqual(len(model.complete("A", max_tokens=1).ids), 1)
        self.assertEqual(painter.draw("A", size=(16, 16)).shape, (16, 16, 3))

    def test_the_command_has_the_exit_status_of_the_binary(self) -> None:
        for args, status in [(["--version"], 0), (["inspect", "absent"], 1), (["--wrong"], 2)]:
            finished = subprocess.run([COMMAND, *args], capture_output=True)
            self.assertEqual(finished.returncode, status, args)

    def test_the_nvrtc_of_the_cuda_extra_is_found(self) -> None:
        (folder,) = nvrtc_roots()
        self.assertTrue(folder.is_relative_to(sys.prefix) and (folder / "libnvrtc.so.12").is_file())

    def test_the_manual_runs_as_printed(self) -> None:
        """Only klein's weights, which take 16 GB, give way to a tiny model."""
        manual = (ROOT / "docs/python.md").read_text()
        code = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
        code = code.replace("black-forest-labs/FLUX.2-klein-4B", str(IMAGES / "klein"))
        names: dict[str, Any] = {}
        with mock.patch("builtins.print") as printed:
            exec(code, names)
        self.assertIn("Paris", printed.call_args_list[0].args[0])
        itself, hound, rates = printed.call_args.args[0]
        self.assertTrue(abs(itself - 1) < 1e-3 and hound > rates + 0.2)
        self.assertEqual(names["edited"].shape, (384, 512, 3))


if __name__ == "__main__":
    unittest.main()
