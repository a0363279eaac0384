"""Croissant 1.0 metadata for the shareable files of a dataset."""

import pyarrow as pa

from agespan.common.storage.strict_yaml import JsonObject
from agespan.manifests.schema import SEX_COLUMNS, DatasetInfo, select_manifest_schema

_NAMESPACE = "http://mlcommons.org/croissant/"
# The terms that Croissant's JSON-LD context maps to the same name in its namespace.
_TERMS = (
    *("citeAs", "column", "equivalentProperty", "extract", "field", "fileProperty", "fileObject", "fileSet", "format"),
    *("includes", "isLiveDataset", "jsonPath", "key", "md5", "parentField", "path", "recordSet", "references", "regex"),
    *("repeated", "replace", "samplingRate", "separator", "source", "subField", "transform"),
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": _NAMESPACE,
    "rai": f"{_NAMESPACE}RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: {"@id": f"cr:{term}", "@type": "@json"} for term in ("data", "examples")},
    **{term: f"cr:{term}" for term in _TERMS},
}
_DATA_TYPES = {pa.bool_(): "sc:Boolean", pa.int64(): "sc:Integer", pa.float64(): "sc:Float", pa.string(): "sc:Text"}
_MANIFEST_NAME = "manifest.parquet"
_SHARD_PREFIXES_BY_RECORD_SET = {"crops": "shards/", "portraits": "portraits/"}


def create_croissant_metadata(info: DatasetInfo, counts: str, personal_data_notice: str) -> JsonObject:
    """Describe the manifest and the generated images. `counts` is a sentence that gives the dataset's size."""
    shards = {path: shard for path, shard in info.shards.items() if not path.startswith("real/")}
    distribution = [_create_file_object(_MANIFEST_NAME, "application/x-parquet", info.manifest_sha256)]
    distribution += [_create_file_object(path, "application/x-tar", shard.sha256) for path, shard in shards.items()]
    has_sex_labels = "sex" in info.models
    record_sets = [_create_manifest_record_set(select_manifest_schema(SEX_COLUMNS if has_sex_labels else ()))]
    attributes = "ages and sexes" if has_sex_labels else "ages"
    for name, prefix in _SHARD_PREFIXES_BY_RECORD_SET.items():
        if shard_paths := [path for path in shards if path.startswith(prefix)]:
            distribution.append(_create_file_set(f"{name}-files", shard_paths))
            record_sets.append(_create_image_record_set(name, f"{name}-files"))
    return {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": f"{_NAMESPACE}1.0",
        "name": "agespan-faces",
        "description": (
            f"An age-labelled face dataset, made with agespan: {counts} Measured {attributes} are model-labelled."
        ),
        "license": "Those of the source photos, and of the models that README.md lists.",
        "rai:personalSensitiveInformation": personal_data_notice,
        "distribution": distribution,
        "recordSet": record_sets,
    }


def _create_node(node_type: str, name: str, **properties: object) -> JsonObject:
    return {"@type": f"cr:{node_type}", "@id": name, "name": name, **properties}


def _create_file_object(path: str, media_type: str, sha256: str | None) -> JsonObject:
    return _create_node("FileObject", path, contentUrl=path, encodingFormat=media_type, sha256=sha256)


def _create_file_set(name: str, shard_paths: list[str]) -> JsonObject:
    containers = [{"@id": path} for path in shard_paths]
    return _create_node("FileSet", name, containedIn=containers, encodingFormat="image/jpeg", includes="*.jpg")


def _create_manifest_record_set(schema: pa.Schema) -> JsonObject:
    fields = []
    for column in schema:
        source = {"fileObject": {"@id": _MANIFEST_NAME}, "extract": {"column": column.name}}
        fields.append(
            _create_node("Field", f"manifest/{column.name}", dataType=_DATA_TYPES[column.type], source=source)
        )
    return _create_node("RecordSet", "manifest", field=fields)


def _create_image_record_set(name: str, file_set_name: str) -> JsonObject:
    """Describe records of an image and its key, which is the file's name without its suffix."""
    file_set = {"@id": file_set_name}
    key_source = {"fileSet": file_set, "extract": {"fileProperty": "filename"}, "transform": {"regex": r"^(.*)\.jpg$"}}
    image_source = {"fileSet": file_set, "extract": {"fileProperty": "content"}}
    fields = [
        _create_node("Field", f"{name}/key", dataType="sc:Text", source=key_source),
        _create_node("Field", f"{name}/image", dataType="sc:ImageObject", source=image_source),
    ]
    return _create_node("RecordSet", name, field=fields)
