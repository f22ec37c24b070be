"""`python -m static_optim_checks` is `static-optim`."""

from .cli import main

raise SystemExit(main())
