"""A real headless browser: the Chromium on PATH, or else conda-forge's Firefox."""

import os
import shutil

from selenium import webdriver

from tritonq_workers.devstack.conda import conda_prefix
from tritonq_workers.devstack.ports import free_port

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def open_browser():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    return chromium(browser, driver) if browser and driver else firefox()


def chromium(browser, driver):
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in ["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", *_QUIET]:
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
    if os.geteuid() == 0:  # Chromium won't start as root with its sandbox.
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver, port=free_port()))


def firefox():
    prefix = conda_prefix("firefox", "firefox", "geckodriver", "gtk3", "alsa-lib", "dbus", "xorg-libxtst")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("--headless")
    # Firefox calls home at every start. Loopback addresses go past a proxy, and nothing listens at this one.
    nowhere = f"127.0.0.1:{free_port()}"
    options.proxy = webdriver.Proxy({"httpProxy": nowhere, "sslProxy": nowhere})
    env = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib")}
    service = webdriver.FirefoxService(str(prefix / "bin/geckodriver"), port=free_port(), env=env)
    return webdriver.Firefox(options, service)
