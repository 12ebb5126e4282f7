"""Lets each of tox's environments find the packages of `shared`, after its own. Python runs this as it starts."""

import os
import site
import sysconfig

site.addsitedir(sysconfig.get_path("purelib", vars={"base": os.path.join(os.environ["TOX_WORK_DIR"], "shared")}))
