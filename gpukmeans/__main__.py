"""`python -m gpukmeans`."""

from gpukmeans.cli import main

raise SystemExit(main())
