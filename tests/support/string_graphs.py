"""A small named model whose input takes strings by a vocabulary."""

from serving.convert.named.pipeline import convert_graph, read_graph_source
from serving.convert.spec import read_spec
from tests.support.graphs import make_graph

SITES = ["<other>", "com.example.app", "München", "東京", "a b"]  # in the order of their ids


def publish_sites(repository, name, sites=SITES):
    """Publish a version whose output `y` is the row of `graphs.TABLE` for each `site`."""
    folder = repository.with_name(f"{name}-source")
    folder.mkdir(exist_ok=True)
    graph = make_graph("y = Gather(item, site)", "int64[N] site")
    (folder / "model.onnx").write_bytes(graph.SerializeToString())
    (folder / "sites.txt").write_text("\n".join(sites), encoding="utf-8")
    (folder / "spec.toml").write_text('[inputs.site]\nvocabulary = "sites.txt"\noov = 0')
    spec = read_spec(folder / "spec.toml")
    source = read_graph_source(folder / "model.onnx", spec)
    return convert_graph(source, spec, repository, name).folder
