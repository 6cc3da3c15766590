import sys

from monai_apps.deploy.launch import main

sys.exit(main())
