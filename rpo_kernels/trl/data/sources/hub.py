"""List and download the files of a data set on the Hub, or find them in the cache if the Hub is unreachable."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import datasets
from datasets.fingerprint import Hasher
from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

from ..errors import describe_error
from .files import REMOTE_PREFIX

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
# The repository or revision does not exist, or access is denied. The cache must not hide these.
CLIENT_ERROR_CODES = (400, 401, 403, 404)


@dataclass(frozen=True)
class HubRepository:
    repo_id: str
    commit: str
    file_names: list[str]

    @classmethod
    def resolve_revision(cls, repo_id: str, revision: str | None) -> "HubRepository":
        """List the files at `revision`. The list is stored, since the Hub's cache holds only the downloaded files."""
        key = Hasher.hash((repo_id, revision or "main"))
        listing_path = Path(datasets.config.HF_DATASETS_CACHE, "rpo_kernels", f"{key}.json").expanduser()
        try:
            if datasets.config.HF_HUB_OFFLINE:
                raise ConnectionError("offline mode is enabled, and the data set has not been downloaded")
            info = HfApi().dataset_info(repo_id, revision=revision, timeout=TIMEOUT_SECONDS)
        except Exception as error:
            status_code = getattr(getattr(error, "response", None), "status_code", None)
            if status_code in CLIENT_ERROR_CODES or not listing_path.is_file():
                raise
            repository = cls(**json.loads(listing_path.read_text(encoding="utf-8")))
            reason = "offline mode" if datasets.config.HF_HUB_OFFLINE else describe_error(error)
            logger.warning(
                "The Hub is unreachable (%s), so %s is read at commit %s.", reason, repo_id, repository.commit
            )
            return repository
        repository = cls(repo_id, str(info.sha), sorted(file.rfilename for file in info.siblings or ()))
        listing_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = listing_path.with_suffix(f".{os.getpid()}.tmp")
        temporary_path.write_text(json.dumps(vars(repository)), encoding="utf-8")
        temporary_path.replace(listing_path)
        return repository

    def get_path(self, file_name: str, streaming: bool = False) -> str:
        """Return the file's path in the cache. If it is absent, download it, or with `streaming` return its URL."""
        cached = try_to_load_from_cache(self.repo_id, file_name, revision=self.commit, repo_type="dataset")
        if isinstance(cached, str):
            return cached
        if streaming:
            return f"{REMOTE_PREFIX}datasets/{self.repo_id}@{self.commit}/{file_name}"
        return hf_hub_download(self.repo_id, file_name, repo_type="dataset", revision=self.commit)
