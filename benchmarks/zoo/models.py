"""The zoo's models, and real inputs for them: a photograph, a paragraph and a recording of speech."""

import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.zoo.exports import EXPORTERS, exported
from examples import resnet

Feed = dict[str, np.ndarray]

# A LibriVox reading, from Debian's package pocketsphinx-testdata.
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0870.wav")
PHOTOGRAPHS = ("chelsea.png", "coffee.png", "astronaut.png")  # among scikit-image's sample data
SENTENCES = (
    "The ferry left the harbour an hour late, because the fog had not lifted and the pilot would not sail until he "
    "could see the far end of the breakwater. Most of the passengers stayed below with their coffee, but a few stood "
    "at the rail and watched the town fade, first the church, then the cranes, and at last the lamp on the pier.",
    "Bread needs only flour, water, salt and time.",
    "Which of these two trains reaches the coast before dark?",
)


@dataclass(frozen=True)
class Samples:
    """`timed` has a batch of one. The others have other sizes, and are only checked."""

    timed: Feed
    others: list[Feed]


@dataclass(frozen=True)
class Entry:
    title: str
    file: Callable[[], Path]
    samples: Callable[[Path], Samples]  # given the recording
    target: float = 1.0
    dims: dict[str, int] = field(default_factory=dict)
    const: dict[str, int] = field(default_factory=dict)


def _packaged(package: str, path: str) -> Path:
    return Path(distribution(package).locate_file(path))


def _photographs(speech: Path) -> Samples:
    paths = [_packaged("scikit-image", f"skimage/data/{name}") for name in PHOTOGRAPHS]
    images = np.stack([resnet.preprocess(resnet.PUBLISHED, path) for path in paths])
    return Samples({"pixel_values": images[:1]}, [{"pixel_values": images[1:]}])


def _texts(published: str, speech: Path, segments: bool = False) -> Samples:
    tokenizer = Tokenizer.from_file(hf_hub_download(published, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def feed(*sentences: str) -> Feed:
        rows = tokenizer.encode_batch(list(sentences))
        arrays = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
        arrays |= {"token_type_ids": [row.type_ids for row in rows]} if segments else {}
        return {name: np.array(values, np.int64) for name, values in arrays.items()}

    return Samples(feed(SENTENCES[0]), [feed(*SENTENCES), feed(SENTENCES[1])])


def _recording(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
            raise ValueError(f"{path} must have one channel of 16-bit samples at 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)


def _spectrograms(speech: Path) -> Samples:
    from transformers import WhisperFeatureExtractor

    audio = _recording(speech)
    features = WhisperFeatureExtractor()([audio, audio[len(audio) // 2 :]], sampling_rate=16000).input_features
    features = np.array(features, np.float32)
    return Samples({"input_features": features[:1]}, [{"input_features": features}])


def _chunks(speech: Path) -> Samples:
    """Chunks of 512 samples after 64 of context. The state is the one that the chunks before leave."""
    import onnxruntime

    chunks = np.lib.stride_tricks.sliding_window_view(_recording(speech), 576)[::512].copy()
    session = onnxruntime.InferenceSession(_silero())
    feeds, state = [], np.zeros((2, 1, 128), np.float32)
    for chunk in chunks:
        feeds.append({"input": chunk[None], "state": state, "sr": np.array(16000)})
        state = session.run(None, feeds[-1])[1]
    batch = {"input": chunks[:5], "state": np.concatenate([feed["state"] for feed in feeds[:5]], 1)}
    return Samples(feeds[len(feeds) // 2], [*feeds, feeds[0] | batch])


def _single_chunks(speech: Path) -> Samples:
    samples = _chunks(speech)
    return Samples(samples.timed, samples.others[:-1])


def _silero() -> Path:
    return _packaged("silero-vad", "silero_vad/data/silero_vad.onnx")


def _both(name: str, title: str, published: str, head: str, samples: Callable[[Path], Samples]) -> dict[str, Entry]:
    def file(exporter: str) -> Path:
        return exported(name, exporter, published, head, samples(SPEECH).timed)

    return {f"{name}-{each}": Entry(f"{title}, {each}", partial(file, each), samples) for each in EXPORTERS}


_MINILM, _DISTILBERT, _GPT2 = "Xenova/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased", "openai-community/gpt2"
_ONE_CHUNK = {"input.0": 1, "input.1": 576, "state.1": 1}
_CLASSIFIER = "AutoModelForImageClassification"

ZOO = {
    "minilm": Entry(
        "all-MiniLM-L6-v2",
        partial(hf_hub_download, _MINILM, "onnx/model.onnx"),
        partial(_texts, _MINILM, segments=True),
    ),
    "silero": Entry("Silero VAD", _silero, _chunks, const={"sr": 16000}),
    "silero-fixed": Entry("Silero VAD, fixed to one chunk", _silero, _single_chunks, 3, _ONE_CHUNK, {"sr": 16000}),
    **_both("distilbert", "DistilBERT", _DISTILBERT, "AutoModel", partial(_texts, _DISTILBERT)),
    **_both("mobilenet", "MobileNetV3-Large", "timm/mobilenetv3_large_100.ra_in1k", "", _photographs),
    **_both("gpt2", "GPT-2", _GPT2, "AutoModelForCausalLM", partial(_texts, _GPT2)),
    **_both("resnet", "ResNet-50", "microsoft/resnet-50", _CLASSIFIER, _photographs),
    **_both("vit", "ViT-Base", "google/vit-base-patch16-224", _CLASSIFIER, _photographs),
    **_both("whisper", "Whisper-tiny's encoder", "openai/whisper-tiny", "AutoModel", _spectrograms),
}
