"""What the `openai` package, lm-eval and the editors' plug-ins get from a real server."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import fastweight
from support import axiom, bases
from support.models import prose
from support.server import serving
from support.tolerances import SUM_ROUNDING, TOKEN_ROUNDING

PROMPTS = ["", "the lamp was l", "a ferry crossed the sound 漢", prose(300, 7) + "    the ti"]


@pytest.fixture(scope="module")
def create(server):
    with server.client() as client:
        yield lambda **fields: client.completions.create(model="any", **fields)


def test_the_model_is_listed_under_its_folders_name(server):
    assert [each.id for each in server.client().models.list()] == ["notes"]
    assert server.request("/health").json == {"status": "ok"}


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.5, "seed": 3}])
def test_the_text_is_that_of_generate_whole_or_streamed(create, model, prompt, sampling):
    expected = model.generate(prompt, max_tokens=20, **sampling)
    whole = create(prompt=prompt, max_tokens=20, logprobs=2, **sampling)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(prompt=prompt, max_tokens=20, **options, **sampling)
    assert whole.choices[0].text == "".join(x.choices[0].text for x in chunks) == expected
    reasons = [x.choices[0].finish_reason for x in chunks]
    assert reasons == [*[None] * (len(chunks) - 1), whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.prompt_tokens == len(model._tokenizer.encode(prompt))
    assert whole.usage.completion_tokens == len(chunks) == len(whole.choices[0].logprobs.tokens)


def test_why_it_finished(create):
    def finish(**fields):
        (choice,) = create(prompt="the lamp was", temperature=0, **fields).choices
        return choice.text, choice.finish_reason

    assert finish(max_tokens=30, stop=" at") == (" lit", "stop")
    assert finish(max_tokens=1)[1] == "length"
    assert finish(max_tokens=0) == ("", "length")


def test_several_prompts_and_several_choices(create, model):
    settings = {"temperature": 2, "seed": 1, "max_tokens": 12, "top_p": 0.99}
    choices = create(prompt=["the", "a"], n=2, **settings).choices
    assert [each.index for each in choices] == [0, 1, 2, 3]
    assert [each.text for each in choices] == model.generate(["the", "the", "a", "a"], **settings)
    assert choices[0].text != choices[1].text


def test_penalties_reach_the_sampler(create, model):
    settings = {"prompt": "the", "temperature": 1.5, "seed": 0, "max_tokens": 60}
    plain = create(**settings).choices[0].text
    penalised = create(**settings, extra_body={"repetition_penalty": 50}).choices[0].text
    assert plain != penalised == model.generate(**settings, repetition_penalty=50)
    assert create(**settings, frequency_penalty=2, presence_penalty=2).choices[0].text != plain


def rolling_nats(server, texts):
    """As lm-eval asks for the log-likelihood of whole texts."""
    end = server.request("/tokenizer_info").json["eos_token"]
    start, *encoded = (
        server.request("/tokenize", {"prompt": x}).json["tokens"] for x in (end, *texts)
    )
    prompts = [start + ids for ids in encoded]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    found = [x["logprobs"] for x in server.request("/v1/completions", body).json["choices"]]
    for ids, each in zip(prompts, found, strict=True):
        assert {len(values) for values in each.values()} == {len(ids) + 1}
        assert each["token_logprobs"][-1] == max(each["top_logprobs"][-1].values())
    return -sum(sum(each["token_logprobs"][1:-1]) for each in found)


def test_lm_evals_requests_add_up_to_eval(server, model):
    texts = [prose(90, 501), "naïve <|endoftext|> 漢字"]
    assert rolling_nats(server, texts) == pytest.approx(
        model.evaluate(text=texts).nats, SUM_ROUNDING
    )
    ids = server.request("/tokenize", {"prompt": texts[1]}).json["tokens"]
    assert server.request("/detokenize", {"tokens": ids}).json["prompt"] == texts[1]


def test_a_generated_token_has_the_log_probability_that_echo_gives_it(create, model):
    ids = model._tokenizer.encode("the lamp")
    made = create(prompt=ids, max_tokens=1, temperature=0, logprobs=5).choices[0]
    (top,) = made.logprobs.top_logprobs
    assert len(top) == 5
    assert 0.5 < sum(map(math.exp, top.values())) < 1 + 1e-6
    echoed = create(prompt="the lamp" + made.text, max_tokens=0, logprobs=0, echo=True).choices[0]
    assert "".join(echoed.logprobs.tokens) == echoed.text == "the lamp" + made.text
    assert echoed.logprobs.text_offset[-1] == len("the lamp")
    assert echoed.logprobs.token_logprobs[-1] == pytest.approx(top[made.text], abs=TOKEN_ROUNDING)


def infill(server, **fields):
    reply = server.request("/infill", {"stop": ["\n"], "top_k": 40, "top_p": 0.9, **fields})
    assert reply.raw.startswith(b'{"content":"'), reply
    return reply.json


@pytest.mark.parametrize("above", ["", prose(40, 3)], ids=len)
def test_the_text_around_the_cursor_is_recalled_and_then_forgotten(server, create, above):
    def complete(**fields):
        return infill(server, input_prefix=above, prompt="key qz", **fields)["content"]

    alone, below = complete(), "\n" + prose(2) + "key qzxjv\n"
    assert complete(input_suffix=below) == "xjv"
    assert complete(input_extra=[{"text": prose(2) + "key qzwky\n", "filename": "a.txt"}]) == "wky"
    settings = {"temperature": 0, "stop": "\n"}
    assert create(prompt=above + "key qz", suffix=below, **settings).choices[0].text == "xjv"
    template = f"<fim_prefix>{above}key qz<fim_suffix>{below}<fim_middle>"
    assert create(prompt=template, **settings).choices[0].text == "xjv"
    create(prompt=above + "key qzxjv\n" * 40, **settings)
    assert complete() == alone not in ("xjv", "wky")


def test_a_keystroke_reads_only_the_last_few_tokens(server):
    above = prose(400, 11)
    first = infill(server, input_prefix=above, prompt="the", input_suffix="\none")
    second = infill(server, input_prefix=above, prompt="the l", input_suffix="\ntwo")
    assert first["timings/prompt_n"] > 3000
    assert second["timings"]["prompt_n"] < 64 < 3000 < second["tokens_cached"]
    assert second["content"].startswith("amp was lit")


def test_sixteen_clients_get_what_each_would_get_alone(run, server):
    rng, shared = random.Random(0), prose(150, 12)
    bodies = [
        {"prompt": shared[: rng.randrange(len(shared))], "suffix": prose(3, n), "seed": n}
        | {"max_tokens": 80, "logprobs": 3}
        for n in range(32)
    ]

    def ask(of, body):
        return of.request("/v1/completions", body).json["choices"]

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda body: ask(server, body), bodies))
    with serving(run) as fresh:
        assert [ask(fresh, body) for body in reversed(bodies)] == together[::-1]


def test_the_context_comes_before_every_prompt(run, model, tmp_path):
    (tmp_path / "notes.txt").write_text("key qzxjv\n" + prose(30) + "the lamp w", encoding="utf-8")
    memory, settings = model.read(tmp_path / "notes.txt"), {"temperature": 0, "stop": "\n"}
    with serving(run, "--context", tmp_path / "notes.txt") as server:
        for prompt, start in (("as lit\nkey qz", "xjv"), ("", "as lit")):
            (choice,) = server.request("/v1/completions", {"prompt": prompt, **settings}).json[
                "choices"
            ]
            assert choice["text"] == model.generate(
                prompt, memory=memory, max_tokens=16, **settings
            )
            assert choice["text"].startswith(start)


def test_a_model_on_a_base(run, tmp_path):
    base, text = bases.make_base(tmp_path / "base"), run.parent / "text"
    out = fastweight.train(text, tmp_path / "run", base=base, steps=30, window=32).run
    model, long = fastweight.load(out), prose(30, 502)
    with serving(out) as server:
        for prompt in (long, long + "the lamp w", long[:500]):
            found = infill(server, prompt=prompt, input_suffix="\nthe lamp")["content"]
            assert found == model.suggest(prompt, "\nthe lamp").text.partition("\n")[0]
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 20}
            (choice,) = server.request("/v1/completions", body).json["choices"]
            assert choice["text"] == model.generate(**body)
        assert model.suggest(long + "the lamp w").text.startswith("as lit")
        nats = model.evaluate(text=long).nats
        assert rolling_nats(server, [long]) == pytest.approx(nats, SUM_ROUNDING)


def test_a_model_with_neither_recall_nor_a_start_token():
    path = axiom.GOLDEN / "plain.bin"
    model = fastweight.load(path)
    with serving(path) as server, server.client() as client:
        fields = {"model": "", "prompt": "the lamp was", "temperature": 0, "suffix": "lit"}
        (choice,) = client.completions.create(**fields, echo=True, logprobs=1).choices
        expected = model.generate("the lamp was", temperature=0, max_tokens=16)
        assert choice.text == "the lamp was" + expected
        assert choice.logprobs.token_logprobs[0] is None
        with pytest.raises(openai.BadRequestError, match="no token 99999"):
            client.completions.create(model="", prompt=[99999])
