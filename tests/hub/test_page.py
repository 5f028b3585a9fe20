"""The hub's pages in a real browser. The fixture fails on any script error, CSP breach or outside request."""

from playwright.async_api import expect

from tests.harness import until
from tests.hub.conftest import days_ago, report, sync
from tests.hub.test_catalog import catalog, listed, row
from tests.money.paid import dime, metered

MARKUP = "<img src=x onerror=alert(1)>/#?"
expect.set_options(timeout=30_000)


async def test_a_cap_set_in_a_browser_refuses_a_call_at_a_gateway(hub, serve, provider, page):
    gateway = await serve(metered(provider.url, None))
    await page.goto(f"{hub.url}/#token={hub.token}")
    await expect(page.get_by_text("No spend in this period")).to_be_visible()
    assert hub.token not in page.url
    await page.get_by_role("link", name="Members").click()
    await page.get_by_label("Name").fill("a")
    await page.get_by_role("button", name="Invite").click()
    assert (await gateway.command(*(await page.inner_text(".notice code")).split()[1:])).returncode == 0
    assert (await gateway.call(body=dime())).status == 200

    await page.get_by_role("link", name="Caps").click()
    await page.get_by_label("Dollars").fill("lots")
    await page.get_by_label("Name").fill("small")
    await page.get_by_label("For", exact=True).select_option("a")
    await page.get_by_role("button", name="Set cap").click()
    await expect(page.get_by_role("alert")).to_contain_text("not an amount")
    await page.get_by_label("Dollars").fill("0.15")
    await page.get_by_role("button", name="Set cap").click()
    await expect(page.get_by_text("$0.15 a month")).to_be_visible()
    await sync(gateway)
    assert (await gateway.call(body=dime())).code == "budget_exhausted"

    page.on("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Remove").click()
    await expect(page.get_by_text("No caps")).to_be_visible()
    await sync(gateway)
    assert (await gateway.call(body=dime())).status == 200
    await page.get_by_role("link", name="Spend").click()
    await expect(page.get_by_role("region", name="Real dollars").locator("strong")).to_have_text("$0.10")


async def test_every_view_shows_names_as_text_and_fits_a_phone(start_hub, page, tmp_path):
    (file := tmp_path / "c.json").write_text(catalog(row(1, "2025-06-01", MARKUP)))
    hub = await start_hub("--catalog", str(file))
    line = {"project": MARKUP, "model": MARKUP + "w" * 200, "route": MARKUP, "metered_usd": "1234.5", "calls": 1}
    sent = report((days_ago(0), 1, line), plans=[{"provider": MARKUP, "state": "shed"}])
    await hub.ask("POST", "/v1/sync", sent, (await hub.invite(MARKUP))["token"])
    await hub.ask("PUT", "/v1/caps/c", {"usd": 1, "member": MARKUP})
    await until(lambda: listed(hub))
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(hub.url + "/#prices")
    for token in ("wrong", hub.token):
        await page.get_by_label("Admin token").fill(token)
        await page.get_by_role("button", name="Sign in").click()
        await expect(page.get_by_text("unknown or revoked" if token == "wrong" else "Set a price")).to_be_visible()
    for label, text in {"Model": MARKUP, "Input": "1", "Output": "2"}.items():
        await page.get_by_label(label, exact=True).fill(text)
    await page.get_by_role("button", name="Set price").click()
    await expect(page.locator("tbody")).to_contain_text(MARKUP)
    views = {"#spend": "By member", "#spend?by=model&since=all": "By model", "#caps": "Caps", "#gateways": "Gateways"}
    for view, title in (views | {"#decisions": "decisions", "#members": "Tokens", "catalog": "1 model"}).items():
        await page.goto(f"{hub.url}/{view}")
        await expect(page.get_by_role("region", name=title)).to_contain_text(MARKUP)
        assert await page.locator("main img").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 360, view
