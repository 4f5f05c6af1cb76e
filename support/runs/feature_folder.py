"""Writing the folder of tools.extract. Each file is whole or absent, so a run can stop anywhere."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from model import Config, VisualEncoder
from support import files
from support.console import progress
from support.descriptions.sources import Descriptions, encoder_of
from support.errors import UserError
from support.options import changed_names, describe_change
from support.reading import arrays, manifest
from support.reading.clips import Clip
from support.reading.corpus import Corpus
from support.reading.folders import names_in
from support.reading.manifest import Listed, Manifest
from support.reading.overlaps import stretch_of
from support.runs import checkpoint, extractor
from support.runs.checkpoint import Checkpoint
from support.runs.header import Header
from support.runs.lineage import json_checksum


class FeatureFolder:
    def __init__(self, path: Path, config: Config) -> None:
        self.path = path
        self.config = config
        self.psi_vis_path = path / manifest.PSI_VIS_FILE
        self.checksum = 0  # of ψ_vis

        # These two are as in the Manifest.
        self.descriptions: dict | None = None
        self.encoder: str | None = None

    def check_is_free(self) -> None:
        if names_in(self.path) and not self.psi_vis_path.exists():
            raise UserError(f"{self.path} holds other files; give --to a new folder.")

    def start(self, psi_vis: VisualEncoder, source: Checkpoint | None, clips: list[Clip]) -> None:
        """Store ψ_vis, or make sure that what is in the folder comes from the same."""
        tensors = psi_vis.state_dict(prefix=extractor.PREFIX)
        self.checksum = extractor.visual_checksum(tensors)
        settings = {name: getattr(self.config, name) for name in extractor.SETTINGS}

        if self.psi_vis_path.exists():
            stored = Checkpoint.read(self.psi_vis_path, extractor.STAGE)
            weights = extractor.visual_checksum(stored.tensors)
            earlier = stored.header.settings | {"the checksum of ψ_vis": weights}
            self.check_same(earlier, settings | {"the checksum of ψ_vis": self.checksum})
            self.take_over(clips)
            return

        # A trained ψ_vis has seen clips, and a score must count them.
        header = Header(extractor.STAGE, settings, run_flags=[], seen={})
        if source is not None:
            known = source.header
            header = replace(header, footage=known.footage, seen=known.seen, trial=known.trial)
        checkpoint.write(self.psi_vis_path, tensors, header)

    def check_same(self, earlier: dict[str, object], now: dict[str, object]) -> None:
        names = changed_names(earlier, now)
        if names:
            changes = "; ".join(describe_change(name, earlier[name], now[name]) for name in names)
            cause = f"{self.path} was extracted with other settings ({changes})"
            raise UserError(f"{cause}; choose another --to.")

    def take_over(self, clips: list[Clip]) -> None:
        """A finished folder may gain clips. Runs have read those that it has, so they stay."""
        try:
            earlier = manifest.manifest_in(self.path)
        except manifest.Unfinished:
            return
        assert earlier is not None

        wanted = {(clip.split, clip.name, self.file_name(clip)) for clip in clips}
        for listed in earlier.clips:
            if (listed.split, listed.name, listed.file) not in wanted:
                cause = f"{self.path} holds {listed.name}, which this command would drop or change"
                raise UserError(f"{cause}; choose another --to.")
        self.descriptions = earlier.descriptions
        self.encoder = earlier.encoder

    def V_path(self, clip: Clip) -> Path:
        return self.path / manifest.V_FOLDER / self.file_name(clip)

    def file_name(self, clip: Clip) -> str:
        """It follows from the frames that are used, so a clip that has changed gets a new file."""
        used = clip.at_rate(self.config.frame_rate)
        return f"{clip.stamp % 2**64:016x}{json_checksum(used):08x}{arrays.SUFFIX}"

    def without_V(self, clips: list[Clip]) -> list[Clip]:
        """One clip for each file that is missing."""
        by_file = {self.V_path(clip): clip for clip in clips}
        return [clip for path, clip in by_file.items() if not path.exists()]

    def add_V(self, clip: Clip, V: np.ndarray) -> None:
        if len(V) != len(clip.at_rate(self.config.frame_rate)):
            advice = "undo that edit while you extract, because training applies it"
            raise UserError(f"frames_to_use drops frames of {clip.name}; {advice}.")
        files.write(self.V_path(clip), as_file(V, clip))

    def add_descriptions(self, descriptions: Descriptions, clips: list[Clip]) -> None:
        self.descriptions = descriptions.settings
        self.encoder = encoder_of(descriptions)
        for clip in progress(clips, "copying descriptions", unit="clip", delay=2):
            used = clip.at_rate(self.config.frame_rate)
            content = as_file(descriptions.features(clip)[used], clip)
            path = self.path / manifest.D_FOLDER / self.file_name(clip)
            if not path.exists():
                files.write(path, content)
            elif path.read_bytes() != content:
                cause = f"{self.path} holds other descriptions of {clip.name}"
                raise UserError(f"{cause}; choose another --to.")

    def finish(self, corpus: Corpus, lang: str, clips: list[Clip]) -> None:
        listing = []
        for clip in clips:
            listed = Listed(
                name=clip.name,
                split=clip.split,
                text=clip.text,
                file=self.file_name(clip),
                frames=len(clip.at_rate(self.config.frame_rate)),
                footage=stretch_of(clip),
            )
            listing.append(listed)

        Manifest(
            lang=lang,
            frame_rate=self.config.frame_rate,
            psi_vis=self.checksum,
            descriptions=self.descriptions,
            encoder=self.encoder,
            limit=corpus.args.limit,
            counts={split: len(corpus.all_entries(split)) for split in corpus.splits},
            skipped={split: corpus.skipped_names(split) for split in corpus.splits},
            clips=listing,
        ).write(self.path)


def as_file(features: np.ndarray, clip: Clip) -> bytes:
    """In float16, which halves the folder and keeps three digits."""
    if not (np.abs(features) <= np.finfo(np.float16).max).all():
        raise UserError(f"the features of {clip.name} are not finite, or too large for 16 bits.")
    content = io.BytesIO()
    np.save(content, features.astype(np.float16))
    return content.getvalue()
