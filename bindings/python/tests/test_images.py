"""Pictures, in each form that Python has for them."""

import base64
import io
import json

import PIL.Image
import pytest
from support import CPU, FIXTURES, random_model

import redraft
from redraft.testing import assert_drafted_equals_plain

PLAIN, TWIN, WIDE = (FIXTURES / "pictures" / f"{name}.png" for name in ("plain", "twin", "wide"))
QUESTION = "What is this?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model("vision", tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def seeing(model):
    with redraft.Engine(model, **CPU) as engine:
        yield engine


def answer(engine, prompt=QUESTION, **options):
    reply = engine.generate(prompt, max_tokens=2, logprobs=3, **options)
    return reply.prompt_ids, reply.logprobs


def test_every_form_of_a_picture_gives_the_same_bits(seeing):
    stats = seeing.generate(QUESTION, images=[PLAIN], max_tokens=1, cache=False).stats
    assert seeing.sees_images() and stats.encoded_images == 1 and stats.image_time > 0
    expected, opened = answer(seeing, images=[PLAIN]), io.BytesIO(PLAIN.read_bytes())
    for images in ([str(PLAIN)], [PLAIN.read_bytes()], (PIL.Image.open(PLAIN),), PLAIN, str(PLAIN), opened):
        assert answer(seeing, images=images) == expected

    url = "data:image/png;base64," + base64.b64encode(PLAIN.read_bytes()).decode()
    text = {"type": "text", "text": QUESTION}
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]
    assert answer(seeing, chat) == expected
    chat, before = [{"role": "user", "content": [text]}], json.dumps([text])
    assert answer(seeing, chat, images=[PLAIN]) == expected and json.dumps(chat[0]["content"]) == before

    ids, logprobs = answer(seeing, images=[TWIN])
    assert ids == expected[0] and logprobs != expected[1]
    assert answer(seeing, images=[PLAIN, TWIN]) != answer(seeing, images=[TWIN, PLAIN])


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK"])
def test_pillows_other_modes_are_converted(seeing, mode):
    picture = PIL.Image.open(PLAIN).convert(mode)
    assert answer(seeing, images=[picture]) == answer(seeing, images=[picture.convert("RGB")])


def test_drafted_equals_plain_after_a_picture_that_was_scaled_down(model, seeing):
    class Stutter:
        def propose(self, context, draft):
            draft.push(context[-1])

    engine = redraft.Engine(model, Stutter(), image_tokens=16, **CPU)
    comparison = assert_drafted_equals_plain(engine, QUESTION, images=[WIDE], max_tokens=20, ignore_eos=True)
    assert len(comparison.plain.prompt_ids) < len(seeing.tokenize(QUESTION, images=[WIDE]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": ["no-such.png"]}, "cannot read the image no-such.png: No such file"),
        ({"images": [b"not a picture"]}, "PNG"),
        ({"images": [7]}, "not int"),
        ({"images": [PLAIN], "raw": True}, "need a message"),
    ],
)
def test_a_bad_picture_names_its_cause(seeing, options, cause):
    with pytest.raises(redraft.InvalidInputError, match=cause):
        seeing.generate(QUESTION, **options)


def test_a_model_without_a_tower_refuses(engine):
    assert not engine.sees_images()
    with pytest.raises(redraft.Error, match="image"):
        engine.generate(QUESTION, images=[PLAIN])
