//! Writes the manual pages and the shell completions, laid out as below `/usr/share`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

const DAEMON_SECTIONS: &str = include_str!("cgpind.8.tail");

fn write(path: &Path, text: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(path, text)
}

/// Text that is laid out already, as roff that keeps it so.
fn verbatim(text: &str) -> String {
    let escape =
        |line: &str| format!("\\&{}\n", line.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq"));
    format!(".nf\n{}.fi\n", text.lines().map(escape).collect::<String>())
}

/// The text after a command's help: notes, and paragraphs that begin with a heading such as `Examples:`.
fn closing_sections(command: &Command) -> String {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let section =
        |paragraph: &str| match paragraph.split_once(":\n").filter(|(heading, _)| heading.len() < 20) {
            Some((heading, body)) => format!(".SH \"{}\"\n{}", heading.to_uppercase(), verbatim(body)),
            None => format!(".SH NOTES\n{}", verbatim(paragraph).replace(".nf\n", "").replace(".fi\n", "")),
        };
    text.split("\n\n").filter(|paragraph| !paragraph.is_empty()).map(section).collect()
}

fn write_pages(share: &Path, command: &Command, section: &str, tail: &str) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let man = Man::new(command.clone()).section(section).source(concat!("cgpin ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    page.extend((closing_sections(command) + tail).bytes());
    write(&share.join(format!("man/man{section}/{name}.{section}")), &page)?;
    command.get_subcommands().try_for_each(|below| write_pages(share, below, section, &see_also("cgpin (1)")))
}

fn see_also(page: &str) -> String {
    format!(".SH \"SEE ALSO\"\n.BR {page},\n.I /usr/share/doc/cgpin\n")
}

fn main() -> io::Result<()> {
    let share =
        PathBuf::from(env::args_os().nth(1).ok_or_else(|| io::Error::other("usage: manuals DIRECTORY"))?);
    let [mut cgpin, mut cgpind] =
        cgpin::internals::commands().map(|command| command.disable_help_subcommand(true));
    cgpin.build();
    cgpind.build();
    write_pages(&share, &cgpin, "1", &see_also("cgpind (8)"))?;
    write_pages(&share, &cgpind, "8", &(DAEMON_SECTIONS.to_owned() + &see_also("cgpin (1)")))?;
    for (shell, file) in [
        (Shell::Bash, "bash-completion/completions/cgpin"),
        (Shell::Zsh, "zsh/site-functions/_cgpin"),
        (Shell::Fish, "fish/vendor_completions.d/cgpin.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut cgpin, "cgpin", &mut script);
        write(&share.join(file), &script)?;
    }
    Ok(())
}
