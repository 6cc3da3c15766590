"""Python runs this file when it is given the app's folder."""

import sys

from monai_apps.deploy.launch import main

sys.exit(main())
