"""`make cluster-check`: a release's whole life on a real cluster, under load.

`__main__`, `release` and `namespace` run on your machine, and need only Python, kubectl and helm.
`driver` runs in a pod with the image under test, where it publishes `model` and starts `callers`.
"""
