"""Black-box tests of the installed daemon against a real OpenSM and stock clients. They need root and no hardware.

| Module      | What it gives a test                                                       |
|-------------|----------------------------------------------------------------------------|
| conftest    | the fixtures `fabric`, `make_fabric`, `shared_fabric` and `share_fabric`   |
| clock       | `skip_time`, `pass_time` and `hurried`, in place of long waits             |
| fabric      | the subnet, its hosts, and the changes and faults that can be made to them |
| daemons     | `start_acmd` and `start_ibacm`                                             |
| client      | raw requests, written without acmd's own codec                             |
| programs    | paths as stock saquery (the truth), ib_acme and librdmacm give them        |
"""
