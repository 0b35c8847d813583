//! Today's date, for `strftime_now`.

use std::fmt::Write;

use super::{Result, invalid};

/// Formats a Unix time, in UTC, with the directives that templates use to state today's date.
pub(super) fn strftime(format: &str, seconds: u64) -> Result<String> {
    const MONTHS: [&str; 12] = [
        "January",
        "February",
        "March",
        "April",
        "May",
        "June",
        "July",
        "August",
        "September",
        "October",
        "November",
        "December",
    ];
    const WEEKDAYS_FROM_EPOCH: [&str; 7] =
        ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

    let (days, hour) = (seconds / 86_400, seconds / 3600 % 24);
    let (year, month, day) = civil_date(days);
    let (month_name, weekday) = (MONTHS[month - 1], WEEKDAYS_FROM_EPOCH[(days % 7) as usize]);
    let (mut out, mut symbols) = (String::new(), format.chars().peekable());
    while let Some(symbol) = symbols.next() {
        if symbol != '%' {
            out.push(symbol);
            continue;
        }
        let is_unpadded = symbols.next_if_eq(&'-').is_some();
        let two = if is_unpadded { 0 } else { 2 };
        match symbols.next().unwrap_or('%') {
            'F' => write!(out, "{year}-{month:02}-{day:02}"),
            'e' => write!(out, "{day:two$}"),
            'I' => write!(out, "{:0two$}", (hour + 11) % 12 + 1),
            'p' => write!(out, "{}", if hour < 12 { "AM" } else { "PM" }),
            'Y' => write!(out, "{year}"),
            'y' => write!(out, "{:0two$}", year % 100),
            'm' => write!(out, "{month:0two$}"),
            'B' => write!(out, "{month_name}"),
            'b' => write!(out, "{month_name:.3}"),
            'd' => write!(out, "{day:0two$}"),
            'A' => write!(out, "{weekday}"),
            'a' => write!(out, "{weekday:.3}"),
            'H' => write!(out, "{hour:0two$}"),
            'M' => write!(out, "{:0two$}", seconds / 60 % 60),
            'S' => write!(out, "{:0two$}", seconds % 60),
            '%' => write!(out, "%"),
            other => return Err(invalid(format!("strftime_now does not support %{other}"))),
        }?;
    }
    Ok(out)
}

/// The year, month and day that lie `days` after 1 January 1970.
fn civil_date(mut days: u64) -> (u64, usize, u64) {
    let (mut year, mut month) = (1970u64, 1);
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = if month == 12 { (year + 1, 1) } else { (year, month + 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::strftime;

    #[test]
    fn dates_match_pythons() {
        let format = "%a %A %d %b %B %m %y %Y %H:%M:%S %%";
        assert_eq!(strftime(format, 0).unwrap(), "Thu Thursday 01 Jan January 01 70 1970 00:00:00 %");
        assert_eq!(strftime(format, 1_709_251_199).unwrap(), "Thu Thursday 29 Feb February 02 24 2024 23:59:59 %");
        assert_eq!(strftime("%Y-%m-%d", 4_107_542_400).unwrap(), "2100-03-01");
        assert_eq!(strftime("%F %-m/%-d %e %I %p", 4_107_542_400).unwrap(), "2100-03-01 3/1  1 12 AM");
        assert!(strftime("%Q", 0).unwrap_err().to_string().contains("%Q"));
    }
}
