"""Measures of a clustering's quality. They take any input and device that `fit` takes."""

from gpukmeans.metrics.scores import calinski_harabasz, davies_bouldin, dunn, inertia, silhouette

__all__ = ["calinski_harabasz", "davies_bouldin", "dunn", "inertia", "silhouette"]
