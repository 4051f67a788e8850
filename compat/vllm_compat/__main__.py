from vllm_compat.cli import main

raise SystemExit(main())
