"""The main path in a stock Firefox, which Playwright cannot drive and WebDriver can."""

import shutil

import pytest
from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

WAIT_SECONDS = 30


class Firefox:
    def __init__(self, driver):
        self.driver = driver
        passing = [NoSuchElementException, StaleElementReferenceException]
        self.wait = WebDriverWait(
            driver, WAIT_SECONDS, poll_frequency=0.1, ignored_exceptions=passing
        )

    def find(self, selector, text=""):
        """Waits for a visible element that has this text."""

        def first_match(driver):
            elements = driver.find_elements(By.CSS_SELECTOR, selector)
            return next(
                (each for each in elements if text in each.text and each.is_displayed()), None
            )

        return self.wait.until(first_match, f"no `{selector}` has `{text}`")


@pytest.fixture
def firefox(start_agent, tmp_path, monkeypatch):
    """It depends on `start_agent` so that it is closed before the processes stop."""
    binary = shutil.which("firefox-esr")
    geckodriver = shutil.which("geckodriver")
    assert binary and geckodriver, (
        "Firefox or geckodriver is not on PATH; tests/web/run installs them"
    )
    # Firefox refuses to run as root in a home that root does not own.
    monkeypatch.setenv("HOME", str(tmp_path))
    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as driver:
        yield Firefox(driver)


def test_signing_in_watching_a_job_and_cordoning_its_node(firefox, secured, tokens, start_agent):
    start_agent(secured, "a")
    firefox.driver.get(secured.url)
    firefox.find("[name=token]").send_keys(tokens["root"], Keys.ENTER)
    firefox.find("[role=status]", "Live")
    secured.submit("train", "echo hello; exec sleep 600")
    firefox.find(".tile", "Busy\n1")

    firefox.driver.switch_to.new_window("tab")
    firefox.driver.get(f"{secured.url}/#/jobs")
    firefox.find("main a", "train").click()
    firefox.find("[role=log]", "hello")
    firefox.find("main a[href='#/node/a']").click()
    firefox.find("svg .label", "job 1")
    firefox.find("button", "Cordon").click()
    firefox.find("dialog input").send_keys("new fans", Keys.ENTER)
    firefox.find("button", "Uncordon")
    assert secured.call("GET", "nodes/a")["note"] == "new fans"

    firefox.driver.back()
    firefox.find("button", "Cancel").click()
    firefox.find("dialog button", "Cancel job").click()
    firefox.find("[data-key=heading] .badge", "cancelled")
    firefox.find("#views a", "Usage").click()
    firefox.find(".legend", "default")
    firefox.find("#views a", "Playground").click()
    firefox.find("button", "Use the example").click()
    firefox.find("h2", "Best set")
