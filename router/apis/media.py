"""Classifies media by MIME type, file name or URI."""

import re

from router.apis.conversation import Media, MediaKind

_MAX_NAME_CHARS = 2048
# Keyed by MIME type or file extension.
_KIND_BY_FILE_TYPE: dict[str, MediaKind] = {
    **dict.fromkeys(("application/pdf", ".pdf"), "document"),
    **dict.fromkeys(("image", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".heic", ".heif", ".avif", ".svg"), "image"),
    **dict.fromkeys(("video", ".mp4", ".mov", ".webm", ".mkv", ".avi", ".mpeg"), "video"),
    **dict.fromkeys(("audio", ".mp3", ".wav", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".flac"), "audio"),
    **dict.fromkeys((".aiff", ".amr", ".wma"), "audio"),
}
_MIME_TYPE = re.compile(r"(?:data:)?(application/pdf|image|video|audio)(?:/[\w.+*-]+)?(?:[;,]|$)")
_FILE_EXTENSION = re.compile(r"(\.\w{1,5})(?:[?#]|$)")
_YOUTUBE_URL = re.compile(r"https?://(?:\w+\.)?(?:youtube\.com|youtu\.be)/")


def find_media_kind(name: str) -> MediaKind | None:
    """Return the kind of media that a file name, MIME type or URI denotes; None for text or unknown types."""
    name = name[:_MAX_NAME_CHARS].strip().lower()
    extension_match = None if name.startswith("data:") else _FILE_EXTENSION.search(name)
    for match in (extension_match, _MIME_TYPE.match(name)):
        if match and match[1] in _KIND_BY_FILE_TYPE:
            return _KIND_BY_FILE_TYPE[match[1]]
    return None


def is_youtube_url(uri: str) -> bool:
    return _YOUTUBE_URL.match(uri) is not None


def build_media(kind: MediaKind, uri: str, detail: str | None = None) -> Media:
    """Return the media at `uri`. The MIME type of a `data:` URI overrides `kind`."""
    if not uri.startswith("data:"):
        return Media(kind, "", detail)
    return Media(find_media_kind(uri) or kind, uri.partition(",")[2], detail)
