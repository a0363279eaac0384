"""A RecordIO writer and reader that follow MXNet's format and share no code with agespan's."""

import struct

MAGIC = bytes.fromhex("0a23d7ce")

_ONLY_PART, _FIRST_PART, _MIDDLE_PART, _LAST_PART = range(4)
_SIZE_BIT_COUNT = 29
_PAYLOAD_HEADER = struct.Struct("IfQQ")


def write_like_mxnet(directory, labelled_images):
    """Write `(label, image)` pairs as `train.rec` and `train.idx` in `directory`, and return the former's path.

    As in insightface's training sets, the first and the last record contain key ranges, and images have two labels.
    """
    last_key = len(labelled_images) + 1
    records = [((last_key, last_key + 1), b"")]
    records += [((label, 1), image) for label, image in labelled_images]
    records.append(((1, last_key), b""))
    data = b""
    index_text = ""
    for key, (labels, image) in enumerate(records):
        index_text += f"{key}\t{len(data)}\n"
        data += _encode_record(_PAYLOAD_HEADER.pack(2, 0, key, 0) + struct.pack("2f", *labels) + image)
    directory.mkdir(exist_ok=True)
    (directory / "train.idx").write_text(index_text)
    (directory / "train.rec").write_bytes(data)
    return directory / "train.rec"


def read_like_arcface_torch(data, index_text):
    """Return the `(label, image)` pairs of the `.rec` content `data`, and the key range of each identity."""
    offsets_by_key = {}
    for line in index_text.splitlines():
        key, offset = line.split("\t")
        offsets_by_key[int(key)] = int(offset)

    (first_identity_key, end_key), _ = _read_record(data, offsets_by_key[0])
    image_keys = range(1, int(first_identity_key))
    identity_keys = range(int(first_identity_key), int(end_key))
    labelled_images = [_read_record(data, offsets_by_key[key]) for key in image_keys]
    key_ranges = [_read_record(data, offsets_by_key[key])[0] for key in identity_keys]
    return labelled_images, key_ranges


def _encode_record(payload):
    """Split `payload` at each aligned magic number, and add part headers and padding."""
    record = b""
    part_start = 0
    for offset in range(0, len(payload) - 3, 4):
        if payload[offset : offset + 4] == MAGIC:
            record += _encode_part(_MIDDLE_PART if part_start else _FIRST_PART, payload[part_start:offset])
            part_start = offset + 4
    record += _encode_part(_LAST_PART if part_start else _ONLY_PART, payload[part_start:])
    return record + bytes(-len(record) % 4)


def _encode_part(part_type, part):
    return MAGIC + struct.pack("I", part_type << _SIZE_BIT_COUNT | len(part)) + part


def _read_record(data, offset):
    """Return the label, or the tuple of labels, and the image of the record at `offset`."""
    payload = _read_payload(data, offset)
    label_count, label, *_ = _PAYLOAD_HEADER.unpack_from(payload)
    labels = struct.unpack_from(f"{label_count}f", payload, _PAYLOAD_HEADER.size)
    image = payload[_PAYLOAD_HEADER.size + 4 * label_count :]
    return labels if label_count else label, image


def _read_payload(data, offset):
    """Join the parts of the record at `offset`, and assert that none contains an aligned magic number."""
    parts = []
    while True:
        magic, type_and_size = struct.unpack_from("<4sI", data, offset)
        assert magic == MAGIC
        part_type, size = divmod(type_and_size, 1 << _SIZE_BIT_COUNT)
        part = data[offset + 8 : offset + 8 + size]
        assert all(part[start : start + 4] != MAGIC for start in range(0, size, 4))
        parts.append(part)
        if part_type not in (_FIRST_PART, _MIDDLE_PART):
            return MAGIC.join(parts)
        offset += 8 + size + -size % 4
