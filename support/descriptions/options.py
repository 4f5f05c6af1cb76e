"""The flags of describe.py that say what to describe, and where."""

from dataclasses import dataclass

from support.errors import UserError
from support.options import DataOptions, Fit, require_not_negative, require_positive


@dataclass(frozen=True)
class TaskOptions(DataOptions):
    splits: str = "train,dev,test"
    """The splits to describe. With a mapper, train,dev is enough."""
    fit: Fit = "height"
    """How to fit a clip of another shape than the training clips. Give pretrain.py the same."""
    texts_from: str | None = None
    """Embed the texts of another run, or of the authors' files."""
    batch_size: int | None = None
    """Frames at a time, or requests in flight. It is otherwise 64, or on a CPU 32."""
    server: str | None = None
    """The URL of an OpenAI-compatible server that runs --mllm, such as vLLM."""
    timeout: float = 300.0
    """Seconds to wait for one reply of the server."""
    retries: int = 5
    """Further tries for a request that fails."""

    def check(self) -> None:
        super().check()
        require_positive(self, "batch_size", "timeout")
        require_not_negative(self, "retries")
        if self.server and not self.server.startswith(("http://", "https://")):
            raise UserError("--server takes a URL such as http://127.0.0.1:8000/v1.")
