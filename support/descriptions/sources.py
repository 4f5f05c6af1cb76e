"""Where descriptions come from: a store of ours, the authors' files, or extracted features."""

import zlib
from pathlib import Path

from support.descriptions import authors
from support.descriptions.authors import AuthorsDescriptions
from support.descriptions.extracted import ExtractedDescriptions
from support.descriptions.store import FILE, Store
from support.errors import UserError
from support.reading.clips import Clip
from support.reading.corpus import Corpus

Descriptions = Store | AuthorsDescriptions | ExtractedDescriptions
AUTHORS_ENCODER = "bert-base-cased, cls"
CLIPS_SAMPLED = 64  # for a checksum


def find_descriptions(place: Path) -> Descriptions:
    """Those in a folder, or those of which this is a file."""
    if not place.is_file():
        if any(place.glob(authors.FILES)):
            return AuthorsDescriptions(place)
        return Store(place)
    if place.match(authors.FILES):
        return AuthorsDescriptions(place.parent)
    if place.name == FILE:
        return Store(place.parent)
    advice = f"name their folder, and give a renamed store its own, as {FILE}"
    raise UserError(f"{place} is not named like a file of descriptions; {advice}.")


def open_descriptions(corpus: Corpus, descriptions_from: str | None) -> Descriptions:
    """Those that extracted features come with, or of --descriptions-from, or else the run's own."""
    if corpus.manifest is not None:
        return ExtractedDescriptions(corpus.top, corpus.manifest)
    if descriptions_from:
        return find_descriptions(Path(descriptions_from))
    return find_descriptions(Path(corpus.args.out, "descriptions"))


def encoder_of(descriptions: Descriptions) -> str:
    """ψ_de and its pooling, which decide what the features mean. The authors' are the paper's."""
    if isinstance(descriptions, AuthorsDescriptions):
        return AUTHORS_ENCODER
    if isinstance(descriptions, ExtractedDescriptions):
        return descriptions.encoder
    name = descriptions.settings["encoder"].removeprefix("google-bert/")  # the hub takes both
    return f"{name}, {descriptions.settings['pooling']}"


def authors_checksum(descriptions: Descriptions | None, clips: list[Clip]) -> int | None:
    """Files in the authors' layout do not say how they were made, so their values must tell."""
    if descriptions is None or descriptions.settings["mllm"] != authors.MLLM:
        return None
    interval = len(clips) // CLIPS_SAMPLED + 1
    features = [descriptions.features(clip).tobytes() for clip in clips[::interval]]
    return zlib.crc32(b"".join(features))


def check_encoder(descriptions: Descriptions, trained_with: str | None) -> None:
    """A network without a mapper reads the features, and knows only those of its own ψ_de."""
    encoder = encoder_of(descriptions)
    if trained_with not in (None, encoder):
        cause = f"the network was trained on features of {trained_with}, and these are of {encoder}"
        raise UserError(f"{cause}; name its own with --descriptions-from.")
